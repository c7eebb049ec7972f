"""The one decoding loop (speculative decoding, arXiv 2211.17192).

Plain decoding is a tree with no node, and one prompt is a batch of one.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, replace
from time import perf_counter

from foredraft.engine.arrays import Array, memory_errors
from foredraft.engine.backend import Backend, Feed
from foredraft.engine.budget import Allowance, Budget, FixedBudget
from foredraft.engine.counters import GenerationCounters
from foredraft.engine.drafter import CachedTokens, CandidateGenerator, NoDrafter, checked_proposal, fault
from foredraft.engine.errors import DrafterError, ModelError
from foredraft.engine.output import Output
from foredraft.engine.prefix_cache import PrefixCache
from foredraft.engine.request import Request
from foredraft.engine.scheduler import Chunk, Scheduler
from foredraft.engine.selector import IndependentSelector, Selector
from foredraft.engine.step import Step, Verified
from foredraft.engine.tree import Tree
from foredraft.engine.tuning import SETUP_SECONDS

PassHook = Callable[[Step], None]
"""Called once a pass, when its tokens are committed and before finished requests leave."""


@dataclass
class HookHandle:
    """Removes a hook: on `remove()`, or at the end of a `with` block."""

    hooks: list[PassHook]
    hook: PassHook

    def remove(self, *_: object) -> None:
        if self.hook in self.hooks:
            self.hooks.remove(self.hook)

    def __enter__(self) -> HookHandle:
        return self

    __exit__ = remove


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
        self.backend = backend
        self.drafter = NoDrafter() if drafter is None else drafter
        self.budget = budget or FixedBudget(8)
        self.selector = selector or IndependentSelector()
        self.scheduler = Scheduler(backend, prefixes, batch_size)
        self.waiting, self.running = self.scheduler.waiting, self.scheduler.running
        self.counters = GenerationCounters(num_sequences=0)
        """The totals. Tokens and cache bytes are added as requests leave."""
        self._hooks: list[PassHook] = []
        self._fault: DrafterError | None = None
        self._unreported: list[Request] = []

    def step(self) -> Step:
        """One pass of the target.

        A drafter's fault costs only its guesses: the step runs to its end, hooks included, and then
        raises DrafterError. The loop can go on, and the next step that returns lists the requests
        that finished meanwhile, unless they were cancelled since. After any other error the caches can't be
        trusted: `close` the loop, or `preempt` its running requests.
        """
        with self.backend.lock:
            started, step = perf_counter(), Step()
            self._admit()
            if chunks := self.scheduler.chunks():
                step.prefill_rows = sum(len(chunk.tokens) for chunk in chunks if chunk.prefilling)
                decoding = [chunk for chunk in chunks if not chunk.prefilling]
                if allowance := self._propose(decoding, step):
                    self._prune(decoding, allowance, step)
                self._forward(chunks, step)
                self._walk(step)
                self._keep(step)
                self._learn(chunks, step)
                self._count(chunks, step, perf_counter() - started)
                for hook in list(self._hooks):
                    hook(step)
            self._retire()
            return self._report(step)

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
        return bool(self.running or self.waiting or self._unreported)

    @property
    def batch_size(self) -> int:
        return self.scheduler.batch_size

    @property
    def prefixes(self) -> PrefixCache | None:
        return self.scheduler.prefixes

    def submit(self, request: Request) -> None:
        """Queue a request, or refuse it."""
        self.scheduler.submit(request)

    def cancel(self, request: Request) -> None:
        """End a request now. What it has computed stays in the prefix cache, and no step will list it as finished."""
        with self.backend.lock:
            if request in self.running:
                self.scheduler.remember(request)
            self._remove(request)

    def preempt(self, request: Request) -> None:
        """Send a running request back to the queue, without its cache. Its answer will be the same."""
        with self.backend.lock:
            self.scheduler.preempt(request)
            self._release(request)

    def close(self) -> None:
        """End every request, and keep none of their caches. The loop can take new ones."""
        with self.backend.lock:
            for request in [*self.waiting, *self.running]:
                self._remove(request)
        self._fault, self._unreported = None, []

    def register_pass_hook(self, hook: PassHook) -> HookHandle:
        self._hooks.append(hook)
        return HookHandle(self._hooks, hook)

    def _admit(self) -> None:
        while self.scheduler.over_bound():
            self.scheduler.remember(self.running[-1])
            self.preempt(self.running[-1])
        self.scheduler.admit()

    def _propose(self, decoding: list[Chunk], step: Step) -> Allowance | None:
        if not decoding or self.backend.drafting == "none":
            return None
        allowance = self.budget.allow(len(decoding), step.prefill_rows)
        if allowance is None:
            return None
        if self.backend.drafting == "chain":
            allowance = replace(allowance, chains=True)
        self._continue_setup()
        started = perf_counter()
        requests = [chunk.request for chunk in decoding]
        try:
            trees = checked_proposal(self.drafter, requests, allowance, self.backend.vocab_size)
        except Exception as error:
            self._blame("propose", error)
            for chunk in decoding:  # a drafter that borrows the target's caches may have left rows in them
                self.backend.keep(chunk.cache, [])
                if chunk.cache.length >= len(chunk.request.tokens):
                    self.backend.crop(chunk.cache, len(chunk.request.tokens) - 1)
        else:
            for chunk, tree in zip(decoding, trees, strict=True):
                chunk.proposed = tree
        step.draft_time = perf_counter() - started
        return allowance

    def _continue_setup(self) -> None:
        """Work that is done once, such as making a draft copy. It is not charged to the step's draft."""
        try:
            self.drafter.continue_setup(SETUP_SECONDS)
        except Exception as error:
            self._blame("continue_setup", error)

    def _prune(self, decoding: list[Chunk], allowance: Allowance, step: Step) -> None:
        parts = [chunk.proposed.split() for chunk in decoding]  # the guesses, and the nodes that no budget prunes
        trees = [fit(guesses, chunk.request, self.backend) for chunk, (guesses, _) in zip(decoding, parts, strict=True)]
        trees = self.budget.prune(trees, allowance, step.draft_time)
        for chunk, tree, (guesses, always) in zip(decoding, trees, parts, strict=True):
            fits = not allowance.chains and fit(always, chunk.request, self.backend) is always
            chunk.proposed, chunk.tree = guesses, tree.with_always(always) if fits else tree

    def _forward(self, chunks: list[Chunk], step: Step) -> None:
        feeds = [chunk.feed() for chunk in chunks]
        wanted, observed = self.drafter.wants_layers, self.drafter.observed_layers
        layers = (*wanted, *(layer for layer in observed if layer not in wanted))
        started = perf_counter()
        output = self._forward_or_free_memory(feeds, layers)
        step.verify_time = perf_counter() - started
        if wanted:
            step.states = _inputs(output, layers, 0, len(wanted))
        end = fed = 0
        for chunk, feed in zip(chunks, feeds, strict=True):
            request, start, end = chunk.request, end, end + feed.outputs
            fed += len(feed.tokens) + len(feed.nodes)
            if request.scoring:
                request.score_prompt(chunk.start, output.logits_array[start:end])
            if chunk.caught_up and not request.finish_reason:
                rows = 1 + len(chunk.tree)
                entry = Verified(request, chunk.proposed, chunk.tree, output, end - rows, len(request.tokens))
                for layer in observed:
                    entry.layer_inputs[layer] = _inputs(output, layers, layers.index(layer), 1)[fed - rows : fed]
                step.verified.append(entry)

    def _forward_or_free_memory(self, feeds: list[Feed], layers: tuple[int, ...]) -> Output:
        for retry in (False, True):
            if retry and self.prefixes:
                self.prefixes.clear()
            try:
                return self.backend.forward(feeds, hidden=self.drafter.wants_hidden, layers=layers)
            except memory_errors():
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
            if entry.prefill:
                self.scheduler.end_prefill(entry.request)

    def _learn(self, chunks: list[Chunk], step: Step) -> None:
        started = perf_counter()
        try:
            self.drafter.observe(step.verified)
            if step.prefill_rows or step.states is not None:
                self.drafter.observe_cached(_cached_tokens(chunks, step))
        except Exception as error:
            self._blame("observe", error)
        step.draft_time += perf_counter() - started
        self.budget.record(step)

    def _count(self, chunks: list[Chunk], step: Step, seconds: float) -> None:
        for chunk in chunks:
            _add_pass(chunk.request.counters, step, seconds, prefill=chunk.prefilling)
        _add_pass(self.counters, step, seconds, prefill=all(chunk.prefilling for chunk in chunks))
        for entry in step.verified:
            for counters in (entry.request.counters, self.counters):
                counters.drafted += len(entry.tree)
                counters.accepted += len(entry.path)
            entry.request.counters.num_generated_elements = len(entry.request.tokens) - entry.request.prompt_size

    def _retire(self) -> None:
        for request in [request for request in self.running if request.finish_reason]:
            self.cancel(request)
            self._unreported.append(request)

    def _remove(self, request: Request) -> None:
        if self.scheduler.remove(request):
            request.finish_reason = request.finish_reason or "cancelled"
            request.counters.num_generated_elements = len(request.tokens) - request.prompt_size
            request.sampler.forget()
            self.counters.add_sequence(request.counters)
            self._release(request)
        elif request in self._unreported:
            self._unreported.remove(request)

    def _report(self, step: Step) -> Step:
        error, self._fault = self._fault, None
        if error:
            raise error
        step.finished, self._unreported = self._unreported, []
        return step

    def _release(self, request: Request) -> None:
        try:
            self.drafter.release(request)
        except Exception as error:
            self._blame("release", error)

    def _blame(self, method: str, error: Exception) -> None:
        self._fault = self._fault or fault(self.drafter, method, error)


def fit(tree: Tree, request: Request, backend: Backend) -> Tree:
    """The part of a tree that the backend can verify and the request can still take."""
    if not tree:
        return tree
    depth = min(request.remaining - 1, backend.headroom(len(request.tokens)))
    if depth < len(tree) or backend.undraftable:
        fits = zip(tree.depths(), tree.tokens, strict=True)
        tree = tree.select(i for i, (d, token) in enumerate(fits) if d <= depth and token not in backend.undraftable)
    return tree.best_chain() if backend.drafting == "chain" else tree


def _inputs(output: Output, layers: tuple[int, ...], first: int, count: int) -> Array:
    """[rows fed, count * hidden]: what entered some of the `layers` that a pass was asked for."""
    assert output.states_array is not None
    size = output.states_array.shape[1] // len(layers)
    return output.states_array[:, first * size : (first + count) * size]


def _cached_tokens(chunks: list[Chunk], step: Step) -> list[CachedTokens]:
    """What the pass added to the caches of the requests that go on."""
    paths = {entry.request: entry.path for entry in step.verified}
    added, first = [], 0
    for chunk in chunks:
        nodes = first + len(chunk.tokens)
        count = chunk.cache.length - chunk.start  # fewer than were accepted, after a rewind
        if count > 0 and not chunk.request.finish_reason:
            rows = [*range(first, nodes), *(nodes + node for node in paths.get(chunk.request, ()))][:count]
            states = None if step.states is None else step.states[rows]
            added.append(CachedTokens(chunk.request, chunk.start, count, states))
        first = nodes + len(chunk.tree)
    return added


def _add_pass(counters: GenerationCounters, step: Step, seconds: float, *, prefill: bool) -> None:
    if prefill:
        counters.prefill_time += seconds
    else:
        counters.steps += 1
        counters.generation_time += seconds
        counters.draft_time += step.draft_time
        counters.verify_time += step.verify_time
