"""Guess that a token is followed by what has most often followed it so far."""

from collections import Counter
from itertools import pairwise

from foredraft import CandidateGenerator, Tree


class Bigram(CandidateGenerator):
    def __init__(self, width=2):
        self.width = width

    def draft(self, tokens, budget):
        guesses, parents, probs = [], [], []
        frontier = [(1.0, -1, tokens[-1])]  # (chance, node, token); -1 is the last committed token
        while frontier and len(guesses) < budget:
            frontier.sort()
            chance, node, token = frontier.pop()  # grow the likeliest leaf
            followers = Counter(after for before, after in pairwise(tokens) if before == token)
            for guess, count in followers.most_common(self.width):
                guesses.append(guess)
                parents.append(node)
                probs.append(chance * count / (sum(followers.values()) + 2))
                frontier.append((probs[-1], len(guesses) - 1, guess))
        return Tree(guesses, parents, probs)
