"""The weights of a model in a GGUF file."""

from __future__ import annotations

from functools import partial

from foredraft.engine.errors import InputError, UnsupportedModelError
from foredraft.loading.gguf_file import GgufFile
from foredraft.loading.layout import Layout, of_expert
from foredraft.loading.mtp import MtpWeights
from foredraft.loading.mtp_names import mtp_in_gguf
from foredraft.loading.weights import Weight, WeightSource
from foredraft.models.family import gguf_family_of
from foredraft.models.metadata import Metadata
from foredraft.models.spec import Role


class GgufWeights(WeightSource):
    def __init__(self, file: GgufFile) -> None:
        self.file = file
        family = gguf_family_of(file.require("general.architecture"), file.tensors)
        if (kind := file.metadata.get("general.type", "model")) != "model":
            raise UnsupportedModelError(f"its type is {kind!r}, not a whole model")
        if "prism.hadamard.version" in file.metadata:
            raise UnsupportedModelError("its weights are stored after a Hadamard transform")
        if "token_embd.weight" not in file.tensors:
            raise InputError(f"{file.path} has no weights; give a whole model's file")
        shapes = {name: tensor.shape for name, tensor in file.tensors.items()}
        metadata = Metadata(file.metadata, family.defaults, shapes, lambda name: file.tensors[name].read().floats())
        self.spec = family.from_metadata(metadata)
        self._layout = Layout(self.spec, family.names, shapes, metadata.extras, interleaved=family.interleaved)
        if family.mtp and any(".nextn." in name for name in shapes):
            self.mtp = partial(MtpWeights, self, family.names, mtp_in_gguf, file.tensors)

    def parts(self, role: Role) -> list[Weight]:
        return self._layout.parts(role, lambda name, expert: of_expert(self.file.tensors[name].read(), expert))
