"""One step of a trained head while drafting: on the backend's own kernels if it has them, or else in torch."""

from __future__ import annotations

import math

import numpy as np

from foredraft.engine.arrays import to_numpy
from foredraft.engine.backend import Backend
from foredraft.engine.capabilities import HasHiddenStates, capability
from foredraft.models.head_cell import CellStep, CellWeights, HasFusedCell

_AS_STORED = (
    "mix", "middle", "gate_up", "down", "kinds", "pointer", "pointer_bias",
    "state_mean", "state_scale", "token_mean", "token_scale", "middle_mean", "middle_gain",
)  # fmt: skip


def cell_step(stored: dict[str, np.ndarray], backend: Backend) -> CellStep:
    """Joins a head's stored weights to the rows of the target's output layer that it scores, as `Head.columns` does."""
    tokens, gain = stored["vocabulary"].tolist(), math.exp(stored["log_gain"])
    vectors = to_numpy(capability(backend, HasHiddenStates).token_vectors(tokens, output=True))
    centre = vectors.mean(0, dtype=np.float64).astype(np.float32)
    vectors = vectors - centre
    weights = CellWeights(
        **{name: stored[name] for name in _AS_STORED},
        tokens=tokens,
        output=vectors * stored["state_scale"] * gain,
        offsets=vectors @ stored["state_mean"] * gain + stored["bias"][:-1],
        centre=centre,
        gain=gain,
        foreign_bias=float(stored["bias"][-1]),
    )
    if isinstance(backend, HasFusedCell):
        return backend.fused_cell(weights)
    from foredraft.candidates.head.torch_step import TorchStep

    return TorchStep(weights, backend)
