"""What sharing a cache gains in scoring, chat and beam search, and whether scoring's memory stays flat.

The sides of each ratio take turns in one run. The default text is model-written filler; the costs depend on its length.
"""

import argparse
import multiprocessing
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from time import perf_counter

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

import foredraft
from foredraft.cli.main import main as command
from foredraft.files.prompts import read_prompts

FILLER = (
    "The river town kept its records in a stone house by the mill, where a clerk noted each barge, its cargo "
    "and the height of the water. Wet years brought timber down from the hills; dry years sent grain up by cart. "
)


def timed(function, *arguments, **keywords):
    started = perf_counter()
    result = function(*arguments, **keywords)
    return perf_counter() - started, result


def passage(tokenizer, text, length, skip=0):
    """About `length` tokens of `text`, repeated if need be."""
    tokens = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    return tokenizer.decode(list(islice(cycle(tokens), skip, skip + length)))


@torch.inference_mode()
def peer_scores(model, context, rows):
    """One right-padded batch that recomputes the context, with logits only where they are needed."""
    width = max(map(len, rows))
    ids = torch.tensor([context + row + [0] * (width - len(row)) for row in rows])  # causal, so padding needs no mask
    logits = model(ids, logits_to_keep=width + 1, use_cache=False).logits[:, :-1].float()
    scores = logits.log_softmax(-1).gather(-1, ids[:, -width:, None])[..., 0]
    return [each[: len(row)] for each, row in zip(scores, rows, strict=True)]


def scoring(engine, text, args):
    tokenizer = engine.tokenizer
    context = passage(tokenizer, text, args.context)
    sequences = [passage(tokenizer, text, 8 + index % 9, 7 * index) for index in range(args.sequences)]
    before, rows = tokenizer(context)["input_ids"], tokenizer(sequences, add_special_tokens=False)["input_ids"]
    peers = [AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype) for dtype in ("float32", "bfloat16")]
    peer = min(peers, key=lambda model: min(timed(peer_scores, model, before[:256], rows[:1])[0] for _ in range(2)))

    def ours(model):
        engine.prefixes.clear()  # so that its time includes the context
        predictor = foredraft.Predictor(model, tokenizer, fields_to_save=["log_probs"], progress=False)
        return {each["id"]: each["log_probs"] for each in predictor.predict(sequences, context_seqs={0: context})}

    sides = {"an engine": engine, "a transformers model": peers[0]}
    runs, peer_time, wanted = {name: [] for name in sides}, 0.0, []
    for turn, start in enumerate(range(0, len(rows), 4)):
        for name, model in sides.items() if turn % 8 == 0 else ():
            runs[name].append(timed(ours, model))
        seconds, scores = timed(peer_scores, peer, before, rows[start : start + 4])
        peer_time, wanted = peer_time + seconds, wanted + scores
    print(f"scoring {len(rows)} sequences under {len(before)} tokens: transformers ({peer.dtype}) {peer_time:.2f} s")
    for name, results in runs.items():
        seconds, found = median(seconds for seconds, _ in results), results[-1][1]
        gap = max((found[index] - scores).abs().max().item() for index, scores in enumerate(wanted))
        print(f"  Predictor on {name}: {seconds:.2f} s, {peer_time / seconds:.1f} times as fast; largest gap {gap:.1e}")


def chat(engine, text, args):
    first = [{"role": "user", "content": passage(engine.tokenizer, text, args.chat_tokens)}]
    engine.prefixes.clear()
    answer = engine.generate(first, max_new_tokens=16).text
    second = [*first, {"role": "assistant", "content": answer}, {"role": "user", "content": "Now put it in one line."}]
    warm_time, warm = timed(engine.generate, second, max_new_tokens=1)
    engine.prefixes.clear()
    cold_time, cold = timed(engine.generate, second, max_new_tokens=1)
    print(
        f"second turn of {cold.counters.prefill_size} tokens, {warm.counters.prefix_hits} reused: first token after "
        f"{warm_time:.3f} s, cold {cold_time:.3f} s, {cold_time / warm_time:.1f} times sooner; "
        f"same token: {warm.tokens == cold.tokens}"
    )


def beams(engine, text, args):
    prompt = engine.tokenizer(passage(engine.tokenizer, text, 32), return_tensors="pt")["input_ids"]
    lengths = {"min_gen_len": args.new_tokens, "max_gen_len": args.new_tokens}
    times = {1: [], 4: []}
    for _ in range(5):
        for size, seconds in times.items():
            engine.prefixes.clear()
            seconds.append(timed(foredraft.BeamSearchSequenceGenerator(engine, beam_size=size, **lengths), prompt)[0])
    one, four = median(times[1]), median(times[4])
    print(f"{args.new_tokens} tokens: 1 beam {one:.2f} s, 4 beams {four:.2f} s, {four / one:.2f} times as long")


def peak_memory(front, folder, count):
    """MiB at the peak of this process, which does nothing else. Linux only."""
    sequences = [f"item {index}" for index in range(10_000, 10_000 + count)]
    if front == "Predictor":
        predictor = foredraft.Predictor(foredraft.load(folder, draft="none"), progress=False)
        assert sum(1 for _ in predictor.predict(sequences, context_seqs={0: FILLER})) == count
    else:
        Path(folder, "in.txt").write_text("\n".join(sequences))
        assert command(["score", f"{folder}/in.txt", "--model", folder, "--output", f"{folder}/out.jsonl"]) == 0
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def memory(args):
    """On a thin random model with the real vocabulary, so that it is quick and its logits are as large."""
    tokenizer, spawn = AutoTokenizer.from_pretrained(args.model), multiprocessing.get_context("spawn")
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    with tempfile.TemporaryDirectory() as folder:
        LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **shape)).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        for front in ("Predictor", "foredraft score"):
            peaks = []
            for count in (args.scored // 10, args.scored):
                with ProcessPoolExecutor(1, spawn) as pool:
                    peaks.append(pool.submit(peak_memory, front, folder, count).result())
            print(
                f"{front}: peak of {peaks[0]:.0f} MiB for {args.scored // 10} sequences, "
                f"{peaks[1]:.0f} MiB for {args.scored}, ratio {peaks[1] / peaks[0]:.3f}"
            )


def main():
    timings = {"scoring": scoring, "chat": chat, "beams": beams}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*timings, "memory"], default=list(timings))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--input", metavar="FILE", help="prompts, whose first turns are joined to make the text")
    parser.add_argument("--context", type=int, default=1000, help="tokens in scoring's context")
    parser.add_argument("--sequences", type=int, default=64, help="scored under it, of 8 to 16 tokens each")
    parser.add_argument("--chat-tokens", type=int, default=2000, help="in the first turn")
    parser.add_argument("--new-tokens", type=int, default=64, help="for each beam")
    parser.add_argument("--scored", type=int, default=10_000, help="the larger count for memory")
    args = parser.parse_args()
    if chosen := [timings[name] for name in args.only if name in timings]:
        text = "\n\n".join(row.turns[0] for row in read_prompts(args.input)) if args.input else FILLER
        engine = foredraft.load(args.model, draft="none")
        engine.generate("Warm up.", max_new_tokens=4)
        print(f"{args.model}, {engine.backend.name} backend, {torch.get_num_threads()} torch threads")
        for measure in chosen:
            measure(engine, text, args)
    if "memory" in args.only:
        memory(args)


if __name__ == "__main__":
    main()
