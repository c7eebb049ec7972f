"""Measures `foredraft serve` from outside, over loopback.

throughput: tokens a second at one client and at several, with a drafter and with `--draft none`;
            with --llama-cpp and --gguf, also of llama-server, which writes as many tokens for the same prompts.
soak:       good requests among disconnects and bad bodies; checks answers, memory and the cache.

The exit status is 1 if a check fails. Flags that aren't known here go to the server.
"""

from __future__ import annotations

import argparse
import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import psutil
from peer_programs import LlamaServer

import foredraft.lab
from foredraft.engine.prefix_cache import MAX_ENTRIES
from foredraft.files.prompts import read_prompts
from foredraft.kernels.native.threads import default_threads

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
PATIENCE = 300
MAX_BODY = 64 << 10
FLAT = 0.03
"""The most that memory may grow from the second quarter of the soak to the last."""

# Model-written.
TOPICS = ("rain", "a bicycle", "the moon", "bread", "chess", "a river", "music", "winter", "a library", "bees")
SCHEMA = {"type": "object", "properties": {"liked": {"type": "boolean"}}, "required": ["liked"]}
BAD_BODIES = (
    (b'{"prompt": "cut sho', 400),
    (b"\xff\xfe\x00", 400),
    (b"[]", 400),
    (b'{"prompt": ""}', 400),
    (b'{"prompt": "a", "temperature": NaN}', 400),
    (b'{"prompt": [99999999]}', 400),
    (b'{"prompt": "a", "max_tokens": 99999999}', 400),
    (b'{"prompt": "a", "suffix": "b"}', 400),
    (b'{"prompt": "a", "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 1}}}}', 400),
    (b'{"prompt": "a", "model": "another"}', 404),
    (b" " * (MAX_BODY + 1), 413),
)


@dataclass
class Server:
    process: psutil.Process
    port: int

    @contextmanager
    def sent(self, path: str, body: Any = None) -> Iterator[HTTPConnection]:
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)) as connection:
            data = json.dumps(body).encode() if isinstance(body, dict) else body
            connection.request("GET" if body is None else "POST", path, data, {"Content-Type": "application/json"})
            yield connection

    def ask(self, path: str, body: Any = None) -> tuple[int, str]:
        with self.sent(path, body) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    def answer(self, path: str, body: dict[str, Any]) -> list[int]:
        """The first choice's tokens, once the whole response has come."""
        status, text = self.ask(path, body | {"return_token_ids": True})
        events = re.findall(r"^data: (\{.*)$", text, re.MULTILINE) if body.get("stream") else [text]
        choices = [choice for event in events for choice in json.loads(event).get("choices", ())]
        if status != 200 or sum(bool(choice["finish_reason"]) for choice in choices) != body.get("n", 1):
            raise RuntimeError(f"status {status}: {text[-300:]}")
        return [token for choice in choices if choice["index"] == 0 for token in choice["token_ids"]]

    def words(self, path: str, body: dict[str, Any]) -> str:
        """On any route, the text and arguments of an answer that has come whole, as JSON spells them."""
        status, text = self.ask(path, body)
        ends = r"\[DONE\]|message_stop|response\.(in)?complete"
        if status != 200 or '"error":{' in text or (body.get("stream") and not re.search(ends, text)):
            raise RuntimeError(f"status {status}: {text[-300:]}")
        fields = "text|content|arguments|partial_json|prompt"
        return "".join(re.findall(rf'"(?:{fields})":"((?:[^"\\]|\\.)*)"', text))

    def gauges(self) -> dict[str, float]:
        found = re.findall(r"^foredraft_(\w+) (\S+)$", self.ask("/metrics")[1], re.MULTILINE)
        return {name: float(value) for name, value in found}


@contextmanager
def serving(flags: Sequence[str]) -> Iterator[Server]:
    command = [sys.executable, "-m", "foredraft", "serve", *flags, "--host", "127.0.0.1", "--port", "0"]
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("w") as stderr:
        process = subprocess.Popen(command, stderr=stderr)
        try:
            while not (found := re.search(r":(\d+)/v1\n", log.read_text())):
                if process.poll() is not None:
                    sys.exit("the server did not start")
                time.sleep(0.1)
            yield Server(psutil.Process(process.pid), int(found[1]))
        finally:
            process.terminate()
            process.wait()
            print(log.read_text(), end="", file=sys.stderr)


def check(claim: str, holds: bool) -> bool:
    print(f"{'ok  ' if holds else 'FAIL'} {claim}")
    return holds


def throughput(args: argparse.Namespace, flags: list[str]) -> bool:
    rows = [row for row in read_prompts(args.input) if row.turns and len(row.turns[0]) <= args.max_chars]
    random.Random(0).shuffle(rows)
    prompts = [row.turns[0] for row in islice(cycle(rows), args.prompts)]
    if not prompts:
        sys.exit(f"{args.input} has no prompt of at most {args.max_chars} characters")
    options = {"max_tokens": args.max_tokens, "temperature": args.temperature, "seed": 0}
    speeds, answers = defaultdict(list), []

    def run(server: Server, clients: int, salt: str, prompts: Sequence[str]) -> list[list[int]]:
        bodies = [  # a salt of its own keeps each request from finding its prompt in the prefix cache
            {"messages": [{"role": "user", "content": prompt}], "cache_salt": f"{salt} {place}", **options}
            for place, prompt in enumerate(prompts)
        ]
        with ThreadPoolExecutor(clients) as pool:
            return list(pool.map(lambda body: server.answer(CHAT, body), bodies))

    def run_llama(peer: LlamaServer, server: Server) -> float:
        bodies = [{"messages": [{"role": "user", "content": prompt}]} for prompt in prompts]
        ids = [json.loads(server.ask("/tokenize", body)[1])["tokens"] for body in bodies]
        started = time.perf_counter()
        with ThreadPoolExecutor(args.clients) as pool:
            written = sum(len(answer["tokens"]) for answer in pool.map(peer.answer, ids, map(len, answers[0])))
        return written / (time.perf_counter() - started)

    with ExitStack() as stack:
        peer, peer_speeds = None, []
        if args.llama_cpp:
            peer = LlamaServer(args.llama_cpp, args.gguf, default_threads(), args.llama_flags.split(), args.clients)
            stack.enter_context(closing(peer)).warm_up(list(range(100, 132)))
        servers = {draft: stack.enter_context(serving([*flags, "--draft", draft])) for draft in (args.draft, "none")}
        for server in servers.values():
            run(server, args.clients, "warm-up", prompts[: args.clients])
        for turn in range(args.rounds):
            for clients in (1, args.clients):
                for draft in list(servers)[:: -1 if turn % 2 else 1]:
                    started = time.perf_counter()
                    answers.append(run(servers[draft], clients, f"{turn} {clients}", prompts))
                    speeds[draft, clients].append(sum(map(len, answers[-1])) / (time.perf_counter() - started))
            if peer:
                peer_speeds.append(run_llama(peer, servers["none"]))
    print(f"{args.model}: {len(prompts)} prompts, {sum(map(len, answers[0]))} new tokens a run, prefill included")
    for (draft, clients), values in speeds.items():
        each = ", ".join(f"{value:.1f}" for value in values)
        print(f"  --draft {draft}, {clients} clients: {statistics.median(values):.1f} tokens/s ({each})")

    def ratio(other: tuple[str, int]) -> float:
        return statistics.median(a / b for a, b in zip(speeds[args.draft, args.clients], speeds[other], strict=True))

    scaling, gain = ratio((args.draft, 1)), ratio(("none", args.clients))
    verdicts = [
        check("every run gave the same tokens", all(each == answers[0] for each in answers)),
        check(f"{args.clients} clients give {scaling:.2f} times the throughput of one (at least 2)", scaling >= 2),
        check(f"and {gain:.3f} times that of --draft none (at least 0.99)", gain >= 0.99),
    ]
    if peer_speeds:
        lead = statistics.median(a / b for a, b in zip(speeds[args.draft, args.clients], peer_speeds, strict=True))
        claim = f"and {lead:.2f} times llama-server's {statistics.median(peer_speeds):.1f} tokens/s (at least 1.3)"
        verdicts.append(check(claim, lead >= 1.3))
    return all(verdicts)


def good_request(number: int) -> tuple[str, dict[str, Any]]:
    rng = random.Random(number)
    text = f"Say {rng.randint(2, 9)} things about {rng.choice(TOPICS)}."
    extras: list[dict[str, Any]] = [
        {},
        {"temperature": 0},
        {"n": 2},
        {"stop": ["."], "frequency_penalty": 0.5},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
        {"prediction": {"type": "content", "content": text}},
    ]
    body = {"seed": number, "max_tokens": rng.randint(4, 36), **rng.choice(extras)}
    if number % 2:
        return CHAT, body | {"messages": [{"role": "user", "content": text}]}
    return TEXT, body | {"prompt": text, "logprobs": rng.choice([None, 2])}


def other_request(number: int) -> tuple[str, dict[str, Any]]:
    """One for the routes without choices, or with a tool, or that scores its prompt."""
    rng = random.Random(number)
    text, limit, forced = f"Do you like {rng.choice(TOPICS)}?", rng.randint(4, 80), rng.random() < 0.5
    messages, common = [{"role": "user", "content": text}], {"seed": number, "stream": rng.random() < 0.5}
    function = {"name": "rate", "parameters": SCHEMA}
    choice, block_choice = ("required", {"type": "any"}) if forced else ("auto", {"type": "auto"})
    chat = {"messages": messages, "tools": [{"type": "function", "function": function}], "tool_choice": choice}
    responses = {"input": text, "tools": [{"type": "function", **function}], "tool_choice": choice}
    blocks = {"messages": messages, "tools": [{"name": "rate", "input_schema": SCHEMA}], "tool_choice": block_choice}
    bodies = {
        CHAT: chat | common | {"max_tokens": limit},
        RESPONSES: responses | common | {"max_output_tokens": limit},
        MESSAGES: blocks | common | {"max_tokens": limit},
        TEXT: common | {"prompt": text, "echo": True, "logprobs": 1, "max_tokens": 0},
        f"{MESSAGES}/count_tokens": blocks,
        "/tokenize": {"prompt": text},
        "/detokenize": {"tokens": [limit] * limit},
    }
    return rng.choice(list(bodies.items()))


def settle(server: Server, salt: str) -> dict[str, float]:
    """Fill the prefix cache with entries of one size, until every older one is pushed out. That leaves
    the same level whatever it held before, unless something has leaked."""
    for number in range(MAX_ENTRIES + 1):
        server.answer(TEXT, {"prompt": [5] * 64, "max_tokens": 1, "cache_salt": f"{salt} {number}"})
    gauges = server.gauges()
    return {name: gauges[name] for name in ("cache_pages", "prefix_cache_bytes", "running", "queued")}


def soak(args: argparse.Namespace, flags: list[str]) -> bool:
    answers: dict[object, object] = {}

    def client(number: int) -> tuple[str, int]:
        rng = random.Random(f"client {number}")
        kind, which = rng.random(), rng.randrange(max(args.requests // 4, 1))
        path, body = good_request(which)
        body["stream"] = rng.random() < 0.5
        try:
            if kind < 0.12:
                data, status = rng.choice(BAD_BODIES)
                outcome = "refused" if server.ask(TEXT, data)[0] == status else f"wrong status for {data[:40]!r}"
            elif kind < 0.27:
                with server.sent(*(other_request(which) if kind < 0.17 else (path, body | {"max_tokens": 200}))):
                    time.sleep(rng.uniform(0, 0.3))
                outcome = "disconnected"
            elif kind < 0.55:
                said = server.words(*other_request(which))
                outcome = "answered" if answers.setdefault(("other", which), said) == said else "answered differently"
            else:
                tokens = server.answer(path, body)
                outcome = "answered" if answers.setdefault(which, tokens) == tokens else "answered differently"
        except (OSError, RuntimeError, ValueError) as error:
            outcome = f"failed: {error}"
        return outcome, server.process.memory_info().rss

    with serving(["--max-body", str(MAX_BODY), "--prefix-cache", "64M", *flags, "--draft", args.draft]) as server:
        before = settle(server, "before")
        started = time.perf_counter()
        with ThreadPoolExecutor(args.clients) as pool:
            outcomes, memory = zip(*pool.map(client, range(args.requests)), strict=True)
        seconds = time.perf_counter() - started
        after = settle(server, "after")
    size = len(memory) // 4
    quarters = [statistics.median(memory[start * size : (start + 1) * size]) / 2**20 for start in range(4)]
    growth, tally = quarters[3] / quarters[1] - 1, Counter(outcomes)
    print(f"{args.model}: {args.requests} requests in {seconds:.0f} s: {dict(tally)}")
    print(f"  resident MiB by quarter: {', '.join(f'{each:.1f}' for each in quarters)}")
    print(f"  idle before: {before}\n  idle after:  {after}")
    verdicts = [
        check(
            "every good request was answered, alike each time, and every bad one refused",
            set(tally) <= {"answered", "refused", "disconnected"},
        ),
        check(f"memory grew {growth:.1%} after warm-up (at most {FLAT:.0%})", growth <= FLAT),
        check("the cache is back at its idle level", before == after),
    ]
    return all(verdicts)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    add = parser.add_argument
    add("what", choices=["throughput", "soak"])
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--draft", default="auto")
    add("--clients", type=int, default=8)
    add("--requests", type=int, default=2000, help="of the soak")
    add("--input", type=Path, default=Path(foredraft.lab.__file__).with_name("workload.jsonl"), help="prompts")
    add("--prompts", type=int, default=24, help="how many a run, in a fixed random order; a short file repeats")
    add("--max-chars", type=int, default=600, help="longer prompts are left out")
    add("--max-tokens", type=int, default=64)
    add("--temperature", type=float, default=0.0)
    add("--rounds", type=int, default=3)
    add("--llama-cpp", type=Path, metavar="DIR", help="has llama-server")
    add("--gguf", type=Path, help="the same model, for llama-server")
    add("--llama-flags", default="", metavar="TEXT", help="more flags for llama-server")
    args, flags = parser.parse_known_args()
    if bool(args.llama_cpp) != bool(args.gguf):
        parser.error("give both --llama-cpp and --gguf, or neither")
    measure = throughput if args.what == "throughput" else soak
    return 0 if measure(args, ["--model", args.model, *flags]) else 1


if __name__ == "__main__":
    sys.exit(main())
