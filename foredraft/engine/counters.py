"""What a request, or a whole call, cost and gained."""

from dataclasses import dataclass


@dataclass(slots=True)
class GenerationCounters:
    """Times are seconds and cache figures bytes. Those of a batch count each pass once."""

    prefill_size: int = 0
    """Prompt tokens, those found in the prefix cache included."""
    num_generated_elements: int = 0
    prefill_time: float = 0.0
    """Up to the first token."""
    generation_time: float = 0.0
    """After the first token."""
    steps: int = 0
    """Verify passes after the first token."""
    drafted: int = 0
    """Nodes verified, after pruning."""
    accepted: int = 0
    cache_size: int = 0
    cache_capacity: int = 0
    prefix_hits: int = 0
    """Prompt tokens that the prefix cache spared."""
    draft_time: float = 0.0
    """The drafter's part of `generation_time`."""
    verify_time: float = 0.0
    """The target's part of `generation_time`."""
    num_sequences: int = 1

    def add_sequence(self, other: "GenerationCounters") -> None:
        """Add what belongs to one sequence alone; passes and their times are shared."""
        self.num_sequences += 1
        self.prefill_size += other.prefill_size
        self.num_generated_elements += other.num_generated_elements
        self.cache_size += other.cache_size
        self.cache_capacity += other.cache_capacity
        self.prefix_hits += other.prefix_hits

    @property
    def num_decoded(self) -> int:
        """The tokens that steps gave: all but each sequence's first."""
        return max(self.num_generated_elements - self.num_sequences, 0)

    @property
    def acceptance_rate(self) -> float:
        return self.accepted / self.drafted if self.drafted else 0.0

    @property
    def tokens_per_step(self) -> float:
        return self.num_decoded / self.steps if self.steps else 0.0

    @property
    def tokens_per_second(self) -> float:
        return self.num_decoded / self.generation_time if self.generation_time else 0.0
