"""How far rounding moves a model: the mean KL divergence from fp32, over the positions of its own greedy answers.

python bench/divergence.py --input quick.jsonl --reference [FILE.gguf ...]
"""

import argparse
import sys
import tempfile
from pathlib import Path

import torch

import foredraft
from foredraft.api.backends import load_backend
from foredraft.api.checkpoint import Checkpoint
from foredraft.api.prompts import encode
from foredraft.engine.backend import Feed
from foredraft.files.prompts import read_prompts


def log_probs(backend, prompt, answer):
    """[len(answer), vocabulary]: the distribution that each token of the answer was chosen from."""
    cache = backend.open()
    logits = backend.forward([Feed(cache, prompt + answer[:-1], outputs=len(answer))]).logits
    backend.close(cache)
    return logits.double().log_softmax(-1)


def reference_files(name, folder):
    """The model as `gguf.quantize` rounds it. Q4_0 keeps the embedding and the output layer in Q8_0, as int4 does."""
    sys.path.insert(0, str(Path(__file__).parents[1]))
    from tests.gguf_files import write_gguf

    model, paths = Checkpoint.find(name).torch_model(), [Path(folder, f"{kind}.gguf") for kind in ("Q8_0", "Q4_0")]
    for path in paths:
        write_gguf(path, model, path.stem, {"token_embd": "Q8_0", "attn_output": path.stem, "output": "Q8_0"})
    return paths


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", metavar="FILE.gguf", nargs="*", help="GGUF files of the same model")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--input", required=True)
    parser.add_argument("--prompts", type=int, help="take only this many, the shortest")
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--reference", action="store_true", help="also Q8_0 and Q4_0 by the gguf package's quantiser")
    args = parser.parse_args()

    engine = foredraft.load(args.model, backend="native", draft="lookup", prefix_cache=0)
    if engine.backend.dtype != "auto":
        parser.error(f"--model is the yardstick, so it can't be {engine.backend.dtype}")
    prompts = sorted((encode(row.prompt, engine.tokenizer)[0] for row in read_prompts(args.input)), key=len)
    prompts = prompts[: args.prompts]
    results = engine.generate(prompts, batch_size=8, max_new_tokens=args.max_new_tokens)
    texts = [(prompt, result.tokens) for prompt, result in zip(prompts, results, strict=True)]
    truths = [log_probs(engine.backend, *text).float() for text in texts]
    print(f"{args.model}: {sum(map(len, truths))} positions in {len(texts)} answers")
    print("| Format | Weights, MB | Mean KL, nats | Least and most of an answer | Same first choice |")
    print("|---|---|---|---|---|")

    with tempfile.TemporaryDirectory() as folder:
        files = [*(reference_files(args.model, folder) if args.reference else ()), *map(Path, args.files)]
        sides = [(dtype, args.model, dtype) for dtype in ("int8", "int4")] + [(f.name, f, "auto") for f in files]
        for name, model, dtype in sides:
            backend = load_backend(Checkpoint.find(model), dtype=dtype)[0]
            if backend.vocab_size != engine.backend.vocab_size:
                parser.error(f"{name} has another vocabulary than {args.model}")
            divergences, same = [], []
            for text, truth in zip(texts, truths, strict=True):
                rough, truth = log_probs(backend, *text), truth.double().log_softmax(-1)
                divergences.append((truth.exp() * (truth - rough)).sum(-1))
                same.append(rough.argmax(-1) == truth.argmax(-1))
            means = [each.mean() for each in divergences]
            print(
                f"| {name} | {backend.weight_bytes / 1e6:.0f} | {torch.cat(divergences).mean():.3g} "
                f"| {min(means):.2g} to {max(means):.2g} | {torch.cat(same).double().mean():.1%} |"
            )


if __name__ == "__main__":
    main()
