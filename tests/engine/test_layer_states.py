"""Drafters that want different layers of the target each get their own."""

import pytest
import torch

import foredraft
from foredraft.candidates.lookup import LookupDrafter
from foredraft.candidates.merged import MergedDrafter
from tests.support import saved, tiny_llama

PROMPTS = ["abc abc abc ab", "Z"]


class Reader(LookupDrafter):
    """Keeps the states that it is shown by either route, by prompt size and place."""

    def __init__(self, *layers):
        super().__init__()
        self.wants_layers, self.cached, self.verified = layers, {}, {}

    def observe(self, verified):
        super().observe(verified)
        for entry in verified if self.wants_layers else ():
            states = torch.cat([torch.as_tensor(entry.layer_inputs[layer]) for layer in self.wants_layers], 1)
            for place, row in enumerate([0, *(1 + node for node in entry.path)], entry.length - 1):
                self.verified[entry.request.prompt_size, place] = states[row]

    def observe_cached(self, added):
        for each in added:
            assert (each.states is None) == (not self.wants_layers)
            for place, state in enumerate(each.states if self.wants_layers else (), each.start):
                self.cached[each.request.prompt_size, place] = torch.as_tensor(state).clone()


@pytest.mark.parametrize("backend", ["native", "static", "transformers"])
def test_each_member_of_a_merge_is_shown_what_it_would_be_alone(tmp_path, backend):
    folder = saved(tiny_llama(num_hidden_layers=3), tmp_path)

    def run(drafter):
        engine = foredraft.load(folder, draft=drafter, backend=backend, budget=3, prefix_cache=0)
        results = engine.generate(PROMPTS, max_new_tokens=40, end_tokens=[], batch_size=2)
        assert sum(result.counters.accepted for result in results)

    members = Reader(2, 0), Reader(), Reader(1, 2)
    run(MergedDrafter(members))
    for member in members[::2]:
        run(alone := Reader(*member.wants_layers))
        for states in (member.cached, member.verified):
            places = states.keys() & alone.cached.keys()
            assert len(places) > 60
            assert all(torch.allclose(states[place], alone.cached[place], atol=1e-4) for place in places)
