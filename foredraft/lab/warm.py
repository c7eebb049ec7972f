"""Has a model write text of its own, so that a drafter can learn from it with no data set.

An instruction-tuned model that is shown only the start of a user's turn invents the user's message
(Magpie, arXiv 2406.08464). It then answers that message.
"""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from itertools import cycle
from pathlib import Path
from time import monotonic
from typing import Any

from tqdm.auto import tqdm

from foredraft.api.engine import Engine, Options, TextRequest, load
from foredraft.api.prompts import Prompt
from foredraft.candidates.recycle import RecycleDrafter

# First words steer the invented messages over many kinds of task. Model-written.
_OPENINGS = (
    "", "", "", "What", "What is the", "Who", "Who was", "When did", "Where is", "Why", "How", "How many", "Explain",
    "Describe", "Compare", "List", "Write a", "Write a short story", "Write an email", "Write a Python", "Draft a",
    "Summarize this news:", "Translate to English:", "Rewrite", "Pretend", "Imagine", "Solve", "If a", "A shop sells",
    "Tom has", "Give me", "Can you", "I need",
)  # fmt: skip
_MARK = "\0"
_SAVE_EVERY = 120  # seconds


def warm(
    options: dict[str, Any], out: Path, tokens: int, prompts: Sequence[Prompt] = (), *, progress: bool = False
) -> int:
    """Teach the table at `out` about `tokens` more tokens, and return its number of contexts.

    `options` are those of `load`. The table is saved as it grows, and when the run is interrupted.
    """
    drafter = RecycleDrafter(out if out.exists() else None)
    # Unless a budget is given, nothing is drafted: in a large batch, rows cost as much as tokens.
    options = {**options, "draft": drafter, "budget": options.get("budget") or 0}
    engine = load(**options, progress=progress)
    drafter.save(out)  # a path that can't be written fails now
    written, saved = 0, monotonic()
    try:
        with tqdm(total=tokens, unit="token", disable=not progress) as bar:
            for request in own_text(engine, prompts, seed=drafter.contexts):  # a table that goes on gets new text
                written += len(request.new_tokens)
                bar.update(min(written, tokens) - bar.n)
                if written >= tokens:
                    break
                if monotonic() - saved > _SAVE_EVERY:
                    drafter.save(out)
                    saved = monotonic()
    finally:
        drafter.save(out)
    return drafter.contexts


def own_text(
    engine: Engine, prompts: Sequence[Prompt] = (), *, batch_size: int = 24, seed: int = 0
) -> Iterator[TextRequest]:
    """Finished requests, without end: answers to `prompts` in turn, or to invented ones."""
    rng = random.Random(seed)
    questions = cycle(prompts) if prompts else _invented(engine, rng, batch_size)
    # Greedy answers are what most users decode; a prompt that comes again needs another answer.
    requests = (
        engine.request(prompt, Options(max_new_tokens=160, temperature=0.7 * (0 < len(prompts) <= n), seed=seed + n))
        for n, prompt in enumerate(questions)
    )
    return engine.run(requests, batch_size=batch_size)


def _invented(engine: Engine, rng: random.Random, batch_size: int) -> Iterator[str]:
    tokenizer = engine.tokenizer
    start = ""
    if tokenizer.chat_template:
        start = tokenizer.apply_chat_template([{"role": "user", "content": _MARK}], tokenize=False).partition(_MARK)[0]
    while True:
        openings = rng.choices(_OPENINGS if start else [opening for opening in _OPENINGS if opening], k=2 * batch_size)
        requests = [
            engine.request(
                tokenizer(start + opening, add_special_tokens=not start)["input_ids"],
                Options(max_new_tokens=48, temperature=1.0, min_p=0.02, seed=rng.getrandbits(32)),
            )
            for opening in openings
        ]
        finished = list(engine.run(requests, batch_size=batch_size))
        for opening, request in zip(openings, finished, strict=True):
            if text := (opening + request.result().text).strip():
                yield text
