"""Decoding with `lookup` beside transformers' `generate`, prompt by prompt in turn; and peak memory.

python bench/decode.py --input quick.jsonl
"""

import argparse
import subprocess
import sys
import time
from collections import Counter

import torch
from transformers import AutoModelForCausalLM

import foredraft
from foredraft.api.prompts import encode
from foredraft.files.prompts import read_prompts

# In a process of its own, which has no torch model in it. Linux only.
MEMORY = """
import sys, foredraft
from foredraft.api.checkpoint import Checkpoint
from foredraft.api.engine import load
def read(name):
    return next(int(line.split()[1]) * 1024 for line in open("/proc/self/status") if line.startswith(name))
Checkpoint.find(sys.argv[1]).tokenizer()
imports = read("VmRSS")
engine = load(sys.argv[1], draft="lookup")
cache = engine.generate(sys.argv[2], max_new_tokens=128).counters.cache_capacity
weights, peak = engine.backend.weight_bytes, read("VmHWM")
print(f"peak memory {peak / 1e6:.0f} MB = imports and tokenizer {imports / 1e6:.0f} + cache {cache / 1e6:.0f}"
      f" + {(peak - imports - cache) / weights:.2f} x the 16-bit weights ({weights / 1e6:.0f} MB)")
"""


class Clock:
    """A streamer that notes when each token came; the first `put` is the prompt."""

    def __init__(self):
        self.times = []

    def put(self, _):
        self.times.append(time.perf_counter())

    def end(self):
        pass


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--input", required=True)
    parser.add_argument("--max-new-tokens", type=int, default=128)
    args = parser.parse_args()

    prompts = [row.turns[0] for row in read_prompts(args.input)]
    subprocess.run([sys.executable, "-c", MEMORY, args.model, max(prompts, key=len)], check=True)
    engine = foredraft.load(args.model, draft="lookup", prefix_cache=0)
    peers = {dtype: AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype) for dtype in ("float32", "bfloat16")}
    tokens, seconds, equal = Counter(), Counter(), Counter()
    for prompt in prompts:
        ours = engine.generate(prompt, max_new_tokens=args.max_new_tokens)
        tokens["lookup"] += ours.counters.num_decoded
        seconds["lookup"] += ours.counters.generation_time
        ids = torch.tensor([encode(prompt, engine.tokenizer)[0]])
        for dtype, model in peers.items():
            clock = Clock()
            with torch.inference_mode():
                theirs = model.generate(
                    ids,
                    attention_mask=torch.ones_like(ids),
                    max_new_tokens=args.max_new_tokens,
                    do_sample=False,
                    streamer=clock,
                )
            tokens[dtype] += len(clock.times) - 2
            seconds[dtype] += clock.times[-1] - clock.times[1]
            equal[dtype] += theirs[0, ids.shape[1] :].tolist() == ours.tokens
    speed = {side: tokens[side] / seconds[side] for side in tokens}
    print(f"foredraft, lookup: {speed['lookup']:.1f} tokens/s")
    for dtype in peers:
        print(
            f"transformers, {dtype}: {speed[dtype]:.1f} tokens/s; foredraft is {speed['lookup'] / speed[dtype]:.2f} "
            f"times as fast, with the same tokens on {equal[dtype]} of {len(prompts)} prompts"
        )


if __name__ == "__main__":
    main()
