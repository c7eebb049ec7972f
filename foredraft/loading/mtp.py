"""The weights of the layer for multi-token prediction (MTP) that a native family's files hold beside the model."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from foredraft.engine.errors import InputError, UnsupportedModelError
from foredraft.loading.layout import Layout, of_expert
from foredraft.loading.mtp_names import StoredMtp, Tensors
from foredraft.loading.weights import Weight, WeightSource
from foredraft.models.names import Names, ways
from foredraft.models.spec import RmsNorm, Role


class MtpWeights(WeightSource):
    """The layer as a model of its own, whose output layer is the first `vocab_size` rows of the target's.

    It is also the `MtpInputs` that a drafter reads.
    """

    def __init__(
        self,
        target: WeightSource,
        names: Names,
        find: Callable[[Tensors, int, int], StoredMtp],
        tensors: Tensors,
        vocab_size: int,
    ) -> None:
        """`find` picks the layer from all the checkpoint's `tensors`."""
        whole, hidden = target.spec, target.spec.hidden
        if not whole.attentions:
            raise UnsupportedModelError("the model has no attention layer to give its MTP layer's shape")
        like = whole.layers[max(whole.attentions)]
        self.spec = replace(whole, layers=(like,), tied=True, vocab_size=min(vocab_size, whole.vocab_size))
        assert isinstance(whole.final_norm, RmsNorm)
        self._norm, self.norm_eps, self.context_limit = whole.final_norm, whole.final_norm.eps, whole.context_limit
        self._target, self._stored = target, find(tensors, len(whole.layers), hidden)
        shapes = {name: tensor.shape for name, tensor in self._stored.layer.items()}
        shapes[f"{ways(names, 'embedding')[0].modules[0]}.weight"] = self.spec.vocab_size, hidden
        try:
            self._layout = Layout(self.spec, names, shapes)
        except (InputError, UnsupportedModelError) as error:
            raise type(error)(f"its MTP layer can't be read as a model of one layer: {error}") from None

    def fusion(self) -> np.ndarray:
        return self._stored.inputs["fusion"].read().floats()

    def norm_weight(self, name: str) -> np.ndarray:
        if name == "target_norm":
            return self._target.vector(Role("final_norm")) + self._norm.offset
        return self._stored.inputs[name].read().floats() + self._norm.offset

    def parts(self, role: Role) -> list[Weight]:
        if role.name == "embedding":  # it serves as the output layer alone, since the inputs are given as vectors
            (head,) = self._target.parts(Role("embedding" if self._target.spec.tied else "head"))
            rows = np.ascontiguousarray(head.data[: self.spec.vocab_size])
            return [replace(head, shape=(len(rows), self.spec.hidden), data=rows)]
        return self._layout.parts(role, lambda name, expert: of_expert(self._stored.layer[name].read(), expert))
