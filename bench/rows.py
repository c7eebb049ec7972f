"""How the time and peak memory of `foredraft generate --input --output` grow with the number of rows.

Each figure is a whole process, and a run of one row gives the fixed cost that is taken off the others.
The default model is a tiny random one, so that the work around the model can't hide behind it.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from itertools import cycle, islice
from pathlib import Path
from time import perf_counter

from foredraft.files.prompts import read_prompts

# In a process of its own: a child's peak memory counts its parent's at the fork.
MAKE_TINY_MODEL = """
import sys, torch, transformers
torch.manual_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
config = transformers.LlamaConfig(
    vocab_size=len(tokenizer), hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2,
    max_position_embeddings=8192, tie_word_embeddings=True,
)
transformers.LlamaForCausalLM(config).save_pretrained(sys.argv[1])
tokenizer.save_pretrained(sys.argv[1])
"""


def write_rows(path: Path, count: int, source: str | None) -> None:
    rng = random.Random(0)
    if source:
        texts = list(islice(cycle(row.turns[0] for row in read_prompts(source) if row.turns), count))
    else:
        texts = [f"Add {rng.randrange(10**6)} and {rng.randrange(10**6)}." for _ in range(count)]
    # A number in front makes every row new to the prefix cache.
    path.write_text("".join(f"{json.dumps({'prompt': f'{n:06}. {text}'})}\n" for n, text in enumerate(texts)))


def measure(command: list[str]) -> tuple[float, float]:
    """A command's seconds and peak resident MiB."""
    started = perf_counter()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        errors = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(errors)
    return perf_counter() - started, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `foredraft generate`.")
    parser.add_argument("--model", help="default: a tiny random Llama")
    parser.add_argument("--input", metavar="FILE", help="prompts to repeat (default: short sums)")
    parser.add_argument("--rows", type=int, nargs=2, default=[1000, 10000], metavar=("FEW", "MANY"))
    parser.add_argument("--max-new-tokens", default="4")
    parser.add_argument("--repeats", type=int, default=2)
    args, passed_on = parser.parse_known_args()
    few, many = args.rows
    if not 1 < few < many:
        parser.error("--rows takes two rising counts above 1")

    runs: dict[int, list[tuple[float, ...]]] = {1: [], few: [], many: []}
    with tempfile.TemporaryDirectory() as folder:
        model, rows, output = args.model or folder, Path(folder, "rows.jsonl"), Path(folder, "answers.jsonl")
        if not args.model:
            measure([sys.executable, "-c", MAKE_TINY_MODEL, model])
        command = [sys.executable, "-m", "foredraft", "generate", "--model", model, "--input", str(rows)]
        command += ["--output", str(output), "--max-new-tokens", args.max_new_tokens, *passed_on]
        for count in [*runs] * args.repeats:
            write_rows(rows, count, args.input)
            output.unlink(missing_ok=True)
            runs[count].append((*measure(command), measure(command)[0]))  # the second finds every row done
            if (written := output.read_bytes().count(b"\n")) != count:
                sys.exit(f"{count} rows gave {written} answers")

    best = {count: [min(column) for column in zip(*each, strict=True)] for count, each in runs.items()}
    print(f"{'rows':>8} {'seconds':>9} {'peak MiB':>9} {'resume check, s':>16}")
    for count, (seconds, memory, resume) in best.items():
        print(f"{count:>8} {seconds:>9.2f} {memory:>9.0f} {resume:>16.2f}")
    print(f"rows: {many / few:.1f}x")
    for name, column in (("time", 0), ("memory", 1)):
        small, large = (best[count][column] - best[1][column] for count in (few, many))
        beyond = f"{large / small:.1f}x" if small > 0 else "too small to measure"
        print(f"{name}: {best[many][column] / best[few][column]:.1f}x in all, {beyond} beyond the fixed cost")


if __name__ == "__main__":
    main()
