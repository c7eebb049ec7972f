"""`observe` and `observe_cached` are each shown the layers that they asked for, whatever the other wants."""

import pytest
import torch

import foredraft
from foredraft.candidates.lookup import LookupDrafter
from foredraft.candidates.merged import MergedDrafter
from tests.support import saved, tiny_llama


class Reader(LookupDrafter):
    """Keeps the states that it is shown, by prompt size and place."""

    def __init__(self, wanted=(), observed=()):
        super().__init__()
        self.wants_layers, self.observed_layers, self.states = wanted, observed, {}

    def observe(self, verified):
        super().observe(verified)
        for entry in verified if self.observed_layers else ():
            states = torch.cat([torch.as_tensor(entry.layer_inputs[layer]) for layer in self.observed_layers], 1)
            for place, row in enumerate([0, *(1 + node for node in entry.path)], entry.length - 1):
                self.states[entry.request.prompt_size, place] = states[row]

    def observe_cached(self, added):
        for each in added if self.wants_layers else ():
            for place, state in enumerate(each.states, each.start):
                self.states[each.request.prompt_size, place] = torch.as_tensor(state).clone()


@pytest.mark.parametrize("backend", ["native", "static", "transformers"])
def test_each_member_of_a_merge_is_shown_its_own_layers(tmp_path, backend):
    folder = saved(tiny_llama(num_hidden_layers=3), tmp_path)

    def run(drafter):
        engine = foredraft.load(folder, draft=drafter, backend=backend, budget=3, prefix_cache=0)
        results = engine.generate(["abc abc abc ab", "Z"], max_new_tokens=40, end_tokens=[], batch_size=2)
        assert sum(result.counters.accepted for result in results)

    members = Reader(wanted=(2, 0)), Reader(observed=(1, 2))
    run(MergedDrafter(members))
    for member in members:
        run(alone := Reader(wanted=member.wants_layers or member.observed_layers))
        places = member.states.keys() & alone.states.keys()
        assert len(places) > 60
        assert all(torch.allclose(member.states[place], alone.states[place], atol=1e-4) for place in places)
