"""How often a head's first guess is the next greedy token, at every position of the model's answers.

    python bench/head_accuracy.py --input dev.jsonl --model M HEAD [HEAD ...]

Beside the heads stands their copy rule alone: the token that followed the longest earlier match.
"""

import argparse
from collections import Counter
from pathlib import Path

import foredraft
from foredraft.api.engine import Options
from foredraft.candidates.head.drafter import HeadDrafter
from foredraft.candidates.head.matches import LONGEST, Matches
from foredraft.candidates.merged import MergedDrafter
from foredraft.lab.workload import read_workload


class Examiner(MergedDrafter):
    """Notes what each head would guess after each text. Under a budget of 0, no position is skipped."""

    def __init__(self, folders):
        super().__init__([HeadDrafter(Path(folder)) for folder in folders])
        self.guesses = {}

    def observe(self, verified):
        super().observe(verified)
        for request in (entry.request for entry in verified):
            views = [head.guess(request, ()) for head in self.members]
            for head in self.members:
                head.finish()
            self.guesses[tuple(request.tokens)] = [max(view, key=view.get) for view in views]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("heads", metavar="HEAD", nargs="+")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--input", required=True)
    args = parser.parse_args()

    examiner, questions = Examiner(args.heads), read_workload(args.input, turns=1)
    engine = foredraft.load(args.model, dtype=args.dtype, draft=examiner, budget=0, prefix_cache=0)
    requests = [engine.request(question.turns[0], Options(max_new_tokens=128)) for question in questions]
    positions, hits = Counter(), Counter()
    for question, request in zip(questions, engine.run(requests, batch_size=30), strict=True):
        tokens, matches = tuple(request.tokens), Matches(request.prompt_size)
        for place in range(request.prompt_size + 1, len(tokens)):
            matches.index(tokens, place)
            guesses = [*examiner.guesses[tokens[:place]], matches.after(tokens[:place][-LONGEST:])[0]]
            for task in (question.task, "all"):
                positions[task] += 1
                hits.update((task, column) for column, guess in enumerate(guesses) if guess == tokens[place])
    names = [*args.heads, "The copy rule"]
    print(f"| Task | Positions | {' | '.join(names)} |\n|{'---|' * (len(names) + 2)}")
    for task, count in sorted(positions.items(), key=lambda pair: pair[0] == "all"):
        print(f"| {task} | {count} | {' | '.join(f'{hits[task, n] / count:.1%}' for n in range(len(names)))} |")


if __name__ == "__main__":
    main()
