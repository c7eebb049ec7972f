import pytest
import torch

from foredraft.candidates.adapter import TransformersDrafter
from foredraft.candidates.conformance import check_drafter


def test_transformers_prompt_lookup_runs_from_a_spec(tmp_path):
    (tmp_path / "theirs.py").write_text(
        "from transformers.generation.candidate_generator import PromptLookupCandidateGenerator as Lookup"
    )
    counters = check_drafter(f"{tmp_path}/theirs.py:Lookup[num_output_tokens=3,max_length=999]")
    assert 3 < counters.tokens_per_step <= 4


def test_each_request_has_its_own_generator_which_hears_how_its_guesses_did():
    updates = []

    class Copier:
        length = None

        def get_candidates(self, input_ids):
            assert self.length is None or self.length <= input_ids.shape[1]
            self.length = input_ids.shape[1]
            return torch.cat([input_ids, input_ids[:, -27:-25]], 1), None

        def update_candidate_strategy(self, input_ids, scores, num_matches):
            updates.append((input_ids.shape[1] - self.length, tuple(scores.shape), num_matches))

    check_drafter(TransformersDrafter(Copier))
    assert updates[0] == (3, (1, 3, 256), 2)


def test_an_instance_that_returns_only_its_guesses_is_told_so():
    class Careless:
        def get_candidates(self, input_ids):
            return torch.tensor([[1, 2]]), None

    with pytest.raises(AssertionError, match=r"drafter Careless failed in propose.*extends its input"):
        check_drafter(Careless())
