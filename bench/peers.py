"""Foredraft beside llama.cpp, OpenVINO GenAI and transformers: the same prompts, token counts and threads.

python bench/peers.py --input quick.jsonl --out peers.jsonl --files DIR --llama-cpp DIR --openvino PYTHON

The sides of one width run together, each in its own process, and take turns prompt by prompt. A run that was stopped
goes on from --out, which may collect several models and choices of sides. Without --input, it only reports.
Speeds are tokens a second: of the prompt, of the answer after its first token, and of the answer with prefill counted.
At 4 bits, `warmed` and `head` are `auto` with what `foredraft warm` and `foredraft train` have left.
"""

import argparse
import re
import sys
from collections import defaultdict
from contextlib import ExitStack, closing
from itertools import chain, zip_longest
from pathlib import Path

from peer_report import leads, plot, table
from peer_sides import all_sides

from foredraft.files.writing import Journal

WARM_UP = "Say in one sentence why the sky is blue."


def prompts_of(model, path, per_task):
    """The warm-up, and token ids by question. Tasks alternate, so that any first part of a run is a fair sample."""
    from transformers import AutoTokenizer

    from foredraft.lab.workload import read_workload

    def encode(text):
        if not tokenizer.chat_template:
            return tokenizer.encode(text)
        return tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)[
            "input_ids"
        ]

    tokenizer, tasks = AutoTokenizer.from_pretrained(model), defaultdict(list)
    for question in read_workload(path, limit=per_task):
        tasks[question.task].append(question)
    questions = filter(None, chain(*zip_longest(*tasks.values())))
    return encode(WARM_UP), {each.id: encode(each.turns[0]) for each in questions}


def compare(sides, warm_up, prompts, journal, args):
    """A turn is one prompt on every side. It is recorded whole or not at all."""
    earlier, names = [turn for turn in journal.rows() if turn["model"] == args.model], [side.name for side in sides]
    done = {turn["id"] for turn in earlier if list(turn["answers"]) == names}
    if done >= set(prompts):
        return
    with ExitStack() as stack:
        programs, loads = {}, {}
        for side in sides:
            programs[side.name] = stack.enter_context(closing(side.start()))
            loads[side.name] = programs[side.name].warm_up(warm_up)
        for question, prompt in prompts.items():
            if question in done:
                continue
            answers, count = {}, None
            for name, program in programs.items():
                # Forcing every answer past its end would make it loop, which flatters drafting.
                answer = program.answer(prompt, count or args.max_new_tokens, may_end=count is None)
                if len(answer["tokens"]) != (count := count or len(answer["tokens"])):
                    raise SystemExit(f"{name} gave {len(answer['tokens'])} tokens for {question}, not {count}")
                answers[name] = answer | {"load": loads[name], "peak": program.peak_bytes}
            turn = {"model": args.model, "bits": sides[0].bits, "id": question, "prompt_size": len(prompt)}
            journal.append(turn | {"count": count, "answers": answers})
            print(f"{sides[0].group}: question {question}", file=sys.stderr)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft-model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for the peers")
    parser.add_argument("--input")
    parser.add_argument("--per-task", type=int, help="take only this many prompts of each task")
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--threads", type=int, help="by default, those that Foredraft would take")
    parser.add_argument("--sides", default="", metavar="REGEX", help='which, of names like "llama.cpp F16 ngram"')
    parser.add_argument("--llama-cpp", type=Path, metavar="DIR", help="has llama-server and llama-quantize")
    parser.add_argument("--openvino", type=Path, metavar="PYTHON", help="one with openvino-genai and optimum-intel")
    parser.add_argument(
        "--files", type=Path, default=Path(), metavar="DIR", help="has NAME-BF16.gguf of both models; gets the rest"
    )
    parser.add_argument("--out", required=True)
    parser.add_argument("--plot", metavar="FILE.png", help="needs matplotlib")
    args = parser.parse_args()

    with Journal(args.out) as journal:
        if args.input:
            from foredraft.kernels.native.threads import default_threads

            args.threads = args.threads or default_threads()
            if not (chosen := [side for side in all_sides(args) if re.search(args.sides, side.name)]):
                parser.error(f"no side matches {args.sides!r}")
            warm_up, prompts = prompts_of(args.model, args.input, args.per_task)
            for group in dict.fromkeys(side.group for side in chosen):
                compare([side for side in chosen if side.group == group], warm_up, prompts, journal, args)
        turns = list(journal.rows())
    print(table(turns), leads(turns), sep="\n\n")
    if args.plot:
        plot(turns, args.plot)


if __name__ == "__main__":
    main()
