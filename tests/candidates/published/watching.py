from tests.support import OracleDrafter


class OffersTheTruth:
    """Before a drafter's class: the drafter grows its trees, but trees with two right nodes are verified instead."""

    def __init__(self, texts, *arguments):
        super().__init__(*arguments)
        self.knowing = OracleDrafter(texts, accuracy=1, depth=2)

    def bind(self, target):
        super().bind(target)
        self.knowing.bind(target)

    def propose(self, requests, allowance):
        super().propose(requests, allowance)
        return self.knowing.propose(requests, allowance)
