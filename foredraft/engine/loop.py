"""The one decoding loop (speculative decoding, arXiv 2211.17192).

Plain decoding is a tree with no node, and one prompt is a batch of one.
"""

from __future__ import annotations

import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, replace
from time import perf_counter

import torch
from torch.utils.hooks import RemovableHandle

from foredraft.engine.backend import Backend, Cache, Feed, Output
from foredraft.engine.budget import Allowance, Budget, FixedBudget
from foredraft.engine.counters import GenerationCounters
from foredraft.engine.drafter import CandidateGenerator, NoDrafter, blame, checked_proposal
from foredraft.engine.errors import InputError, ModelError
from foredraft.engine.prefix_cache import PrefixCache
from foredraft.engine.request import Request
from foredraft.engine.sampler import require_count
from foredraft.engine.selector import IndependentSelector, Selector
from foredraft.engine.step import Step, Verified
from foredraft.engine.tree import NO_TREE, Tree

PassHook = Callable[[Step], None]
"""Called once a pass, when its tokens are committed and before finished requests leave."""


@dataclass(slots=True)
class _Lane:
    """A request's share of the coming pass."""

    request: Request
    cache: Cache
    tokens: list[int]
    """Committed tokens that the cache lacks: the last one, or a chunk of the prompt."""
    prefilling: bool
    proposed: Tree = NO_TREE
    tree: Tree = NO_TREE

    def feed(self) -> Feed:
        caught_up = self.cache.length + len(self.tokens) == len(self.request.tokens)
        outputs = 1 + len(self.tree) if caught_up else 0
        return Feed(self.cache, self.tokens, self.tree.tokens, self.tree.parents, outputs)


class Loop:
    """Runs requests to their ends. They may join and leave between steps."""

    def __init__(
        self,
        backend: Backend,
        drafter: CandidateGenerator | None = None,
        budget: Budget | None = None,
        *,
        selector: Selector | None = None,
        prefixes: PrefixCache | None = None,
        batch_size: int = sys.maxsize,
    ) -> None:
        require_count("batch_size", batch_size, 1)
        self.backend = backend
        self.drafter = NoDrafter() if drafter is None else drafter
        self.budget = budget or FixedBudget(8)
        self.selector = selector or IndependentSelector()
        self.prefixes = prefixes
        self.batch_size = batch_size
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.counters = GenerationCounters(num_sequences=0)
        """The totals. Tokens and cache bytes are added as requests leave."""
        self._hooks: OrderedDict[int, PassHook] = OrderedDict()

    def step(self) -> Step:
        """One pass of the target. After a DrafterError the loop can go on; after others, close it."""
        with self.backend.lock:
            started, step = perf_counter(), Step()
            self._admit()
            if lanes := self._schedule(step):
                allowance = self._propose(lanes, step)
                self._prune(lanes, allowance, step)
                self._forward(lanes, step)
                self._walk(step)
                self._keep(step)
                self._learn(step)
                self._count(lanes, step, perf_counter() - started)
                for hook in list(self._hooks.values()):
                    hook(step)
            self._retire(step)
            return step

    def run(self, requests: Iterable[Request] = ()) -> Generator[Step, None, None]:
        """Step until all is done, and raise any request's error. However it ends, nothing leaks."""
        try:
            for request in requests:
                self.submit(request)
            while self.busy:
                step = self.step()
                for request in step.finished:
                    if request.error:
                        raise request.error
                yield step
        finally:
            self.close()

    @property
    def busy(self) -> bool:
        return bool(self.running or self.waiting)

    def submit(self, request: Request) -> None:
        """Queue a request, or refuse it."""
        check_prompt(request.tokens, self.backend)
        request.max_new_tokens = min(request.max_new_tokens, self.backend.context_limit - request.prompt_size)
        if request.remaining <= 0:
            request.finish_reason = "length"
        self.waiting.append(request)

    def cancel(self, request: Request) -> None:
        """End a request now and free its cache."""
        with self.backend.lock:
            for queue in (self.waiting, self.running):
                if request in queue:
                    queue.remove(request)
                    request.finish_reason = request.finish_reason or "cancelled"
                    self._free(request)

    def close(self) -> None:
        for request in [*self.waiting, *self.running]:
            self.cancel(request)

    def register_pass_hook(self, hook: PassHook) -> RemovableHandle:
        handle = RemovableHandle(self._hooks)
        self._hooks[handle.id] = hook
        return handle

    def _admit(self) -> None:
        while self.waiting and len(self.running) < self.batch_size:
            request = self.waiting[0]
            if request.cache is None and request.finish_reason is None:
                if self.prefixes and request.source is None:
                    if any(other.tokens == request.tokens for other in self.running if not other.finish_reason):
                        return  # its twin is in prefill, and will leave the prompt in the prefix cache
                    request.cache = self.prefixes.find(request.tokens[:-1], request.cache_salt)
                request.cache = request.cache or self.backend.open(request.source)
                request.counters.prefix_hits = request.cache.length
            self.running.append(self.waiting.popleft())

    def _schedule(self, step: Step) -> list[_Lane]:
        """Every decoding request gets a lane; prompts share one chunk, first come first served."""
        lanes = []
        for request in self.running:
            if request.finish_reason or request.paused or request.cache is None:
                continue
            start, end = request.cache.length, len(request.tokens)
            prefilling = end == request.prompt_size or end - start > 1
            if prefilling:
                end = min(end, start + self.backend.prefill_chunk - step.prefill_rows)
                step.prefill_rows += end - start
            if end > start:
                lanes.append(_Lane(request, request.cache, request.tokens[start:end], prefilling))
        return lanes

    def _propose(self, lanes: list[_Lane], step: Step) -> Allowance | None:
        decoding = [lane for lane in lanes if not lane.prefilling]
        if not decoding or self.backend.drafting == "none":
            return None
        allowance = self.budget.allow(len(decoding), step.prefill_rows)
        if allowance is None:
            return None
        if self.backend.drafting == "chain":
            allowance = replace(allowance, chains=True)
        started = perf_counter()
        requests = [lane.request for lane in decoding]
        trees = checked_proposal(self.drafter, requests, allowance, self.backend.vocab_size)
        for lane, tree in zip(decoding, trees, strict=True):
            lane.proposed = tree
        step.draft_time = perf_counter() - started
        return allowance

    def _prune(self, lanes: list[_Lane], allowance: Allowance | None, step: Step) -> None:
        if allowance is None:
            return
        decoding = [lane for lane in lanes if not lane.prefilling]
        trees = [fit(lane.proposed, lane.request, self.backend) for lane in decoding]
        for lane, tree in zip(decoding, self.budget.prune(trees, allowance, step.draft_time), strict=True):
            lane.tree = tree

    def _forward(self, lanes: list[_Lane], step: Step) -> None:
        feeds = [lane.feed() for lane in lanes]
        started = perf_counter()
        output = self._forward_or_free_memory(feeds)
        step.verify_time = perf_counter() - started
        row = 0
        for lane, feed in zip(lanes, feeds, strict=True):
            if feed.outputs:
                length = len(lane.request.tokens)
                step.verified.append(Verified(lane.request, lane.proposed, lane.tree, output, row, length))
                row += feed.outputs

    def _forward_or_free_memory(self, feeds: list[Feed]) -> Output:
        for retry in (False, True):
            if retry and self.prefixes:
                self.prefixes.clear()
            try:
                return self.backend.forward(feeds)
            except (MemoryError, torch.OutOfMemoryError):
                continue  # leaving the handler frees the tensors that its traceback holds
        tokens = sum(feed.cache.length + len(feed.tokens) for feed in feeds)
        raise ModelError(
            f"out of memory with {tokens} tokens in {len(feeds)} sequences; "
            "use a smaller batch, a shorter prompt or a smaller model"
        )

    def _walk(self, step: Step) -> None:
        started = perf_counter()
        if step.verified:
            self.selector.walk(step.verified)
        step.walk_time = perf_counter() - started

    def _keep(self, step: Step) -> None:
        """Leave each cache with all its request's tokens but the last."""
        started = perf_counter()
        for entry in step.verified:
            request = entry.request
            if entry.tree and request.cache:
                self.backend.keep(request.cache, entry.path[: max(len(request.tokens) - entry.length - 1, 0)])
        for request in self.running:
            if request.rewound_to is not None and request.cache:
                length = min(request.rewound_to, len(request.tokens) - 1)
                if length < request.cache.length:
                    self.backend.crop(request.cache, length)
                request.rewound_to = None
                self._release(request)
        step.verify_time += perf_counter() - started
        for entry in step.verified:
            if entry.prefill and self.waiting:
                self._remember(entry.request)

    def _learn(self, step: Step) -> None:
        started = perf_counter()
        with blame(self.drafter, "observe"):
            self.drafter.observe(step.verified)
        step.draft_time += perf_counter() - started
        self.budget.record(step)

    def _count(self, lanes: list[_Lane], step: Step, seconds: float) -> None:
        for lane in lanes:
            _add_pass(lane.request.counters, step, seconds, prefill=lane.prefilling)
        _add_pass(self.counters, step, seconds, prefill=all(lane.prefilling for lane in lanes))
        for entry in step.verified:
            for counters in (entry.request.counters, self.counters):
                counters.drafted += len(entry.tree)
                counters.accepted += len(entry.path)
            entry.request.counters.num_generated_elements = len(entry.request.tokens) - entry.request.prompt_size

    def _retire(self, step: Step) -> None:
        step.finished = [request for request in self.running if request.finish_reason]
        for request in step.finished:
            if request.finish_reason != "error":
                self._remember(request)
            self.running.remove(request)
            self._free(request)

    def _remember(self, request: Request) -> None:
        if self.prefixes and request.cache and request.source is None:
            self.prefixes.store(request.tokens, request.cache, request.cache_salt)

    def _free(self, request: Request) -> None:
        counters = request.counters
        counters.num_generated_elements = len(request.tokens) - request.prompt_size
        if request.cache:
            counters.cache_size, counters.cache_capacity = self.backend.cache_bytes(request.cache)
            self.backend.close(request.cache)
            request.cache = None
        self.counters.add_sequence(counters)
        self._release(request)

    def _release(self, request: Request) -> None:
        with blame(self.drafter, "release"):
            self.drafter.release(request)


def check_prompt(tokens: list[int], backend: Backend) -> None:
    """Refuse a prompt that `backend` can't continue."""
    if not tokens:
        raise InputError("the prompt is empty; give at least one token")
    if len(tokens) > backend.context_limit:
        raise InputError(
            f"the prompt has {len(tokens)} tokens, past the model's context of {backend.context_limit}; shorten it"
        )
    for place, token in enumerate(tokens):
        if type(token) is not int or not 0 <= token < backend.vocab_size:
            raise InputError(f"token {place} of the prompt is {token!r}, not an id from 0 to {backend.vocab_size - 1}")


def fit(tree: Tree, request: Request, backend: Backend) -> Tree:
    """The part of a tree that the backend can verify and the request has room for."""
    if not tree:
        return tree
    depth = min(request.remaining - 1, backend.headroom(len(request.tokens)))
    if depth < len(tree) or backend.undraftable:
        fits = zip(tree.depths(), tree.tokens, strict=True)
        tree = tree.select(i for i, (d, token) in enumerate(fits) if d <= depth and token not in backend.undraftable)
    return tree.best_chain() if backend.drafting == "chain" else tree


def _add_pass(counters: GenerationCounters, step: Step, seconds: float, *, prefill: bool) -> None:
    if prefill:
        counters.prefill_time += seconds
    else:
        counters.steps += 1
        counters.generation_time += seconds
        counters.draft_time += step.draft_time
        counters.verify_time += step.verify_time
