"""Rewriting a file with a small edit, beside the most that the kernels' cost curve allows.

    python -m bench.rewrite

The ceiling is what a drafter that is free and never wrong would get: the best rows a second of a
verify pass, over one row's, measured between the runs at the same context.
"""

import argparse
import statistics
from collections import Counter
from pathlib import Path

import foredraft
from bench.kernels import pass_time
from foredraft.api.prompts import encode
from foredraft.engine.backend import Feed

ROOT = Path(__file__).parents[1]
EDITS = {
    "bench/garbage.py": "rename the class Garbage to Nonsense",
    "foredraft/engine/errors.py": "rename the class ModelError to TargetError",
    "foredraft/api/devices.py": "rename the variable device to place",
}
ROWS = (1, 4, 5, 6, 8, 10, 12, 15, 20, 24, 32)


def ceiling(backend, tokens):
    cache = backend.open()
    backend.forward([Feed(cache, tokens)])
    rounds = [[pass_time(backend, cache, rows) for rows in ROWS] for _ in range(5)]
    backend.close(cache)
    seconds = [statistics.median(times) for times in zip(*rounds, strict=True)]
    return max(rows * seconds[0] / time for rows, time in zip(ROWS, seconds, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    args = parser.parse_args()

    engines = {draft: foredraft.load(args.model, draft=draft, prefix_cache=0) for draft in ("none", "auto")}
    seconds, at_ceiling = Counter(), 0.0
    for name, edit in EDITS.items():
        prompt = f"```python\n{(ROOT / name).read_text()}```\n\nIn this file, {edit}. Write out the whole new file."
        results = {draft: engine.generate(prompt, max_new_tokens=400) for draft, engine in engines.items()}
        plain, drafted = results["none"], results["auto"]
        assert drafted.tokens == plain.tokens
        halfway = encode(prompt, engines["none"].tokenizer)[0] + plain.tokens[: len(plain.tokens) // 2]
        most = ceiling(engines["none"].backend, halfway)
        seconds.update({draft: result.counters.generation_time for draft, result in results.items()})
        at_ceiling += plain.counters.generation_time / most
        print(
            f"{name}: {len(plain.tokens)} tokens, {drafted.counters.tokens_per_step:.1f} a step, "
            f"{plain.counters.generation_time / drafted.counters.generation_time:.2f} times plain, ceiling {most:.2f}"
        )
    print(
        f"auto: {seconds['none'] / seconds['auto']:.2f} times plain, {at_ceiling / seconds['auto']:.0%} of the ceiling"
    )


if __name__ == "__main__":
    main()
