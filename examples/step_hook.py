"""Watch generation through both kinds of hook: one call a position, and one call a verify pass."""

import argparse

import foredraft

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompt", nargs="?", default="red, green, blue, red, green, blue, red,")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
args = parser.parse_args()

engine = foredraft.load(args.model, draft="lookup", budget=4)
generator = foredraft.SamplingSequenceGenerator(engine, temperature=0, max_gen_len=12, compute_scores=True)


def show_token(prompt_indices, seqs, step_scores, prefill):
    if prefill:
        print(f"prefill of {seqs.shape[1]} tokens")
    else:
        print(f"  {engine.tokenizer.decode(seqs[0, -1])!r:12} p = {step_scores[0, -1].exp():.2f}")


def show_pass(prompt_indices, trees, paths):
    print(f"pass: {len(paths[0])} of {len(trees[0])} drafted tokens accepted")


with generator.register_step_hook(show_token), generator.register_verify_hook(show_pass):
    text, output = foredraft.TextCompleter(generator)(args.prompt)
print(f"{text!r}: {output.counters.num_generated_elements} tokens, {output.counters.steps} verify passes")
