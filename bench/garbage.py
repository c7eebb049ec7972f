"""A drafter that is confident and wrong, to measure what a useless one costs.

foredraft bench --draft bench/garbage.py:Garbage
"""

import random

from foredraft import CandidateGenerator, Tree


class Garbage(CandidateGenerator):
    def bind(self, target):
        self.rng, self.vocab_size = random.Random(0), target.backend.vocab_size

    def draft(self, tokens, budget):
        return Tree.chain([self.rng.randrange(self.vocab_size) for _ in range(min(budget, 8))], confidence=0.9)
