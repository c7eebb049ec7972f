"""Scores many sequences under shared contexts, with the interface of Profluent's E1 predictor."""

from foredraft.api.predictor.adapter import BlockCausalAdapter
from foredraft.api.predictor.predictor import Predictor

__all__ = ["BlockCausalAdapter", "Predictor"]
