"""Checkpoints. What is named here serves a callback that saves in a way of its own."""

from xltrain._utils.weight_names import match_names
from xltrain.checkpoint.retention import Retention
from xltrain.checkpoint.state import with_evaluation_weights
from xltrain.checkpoint.weights import FrozenWeights

__all__ = ["FrozenWeights", "Retention", "match_names", "with_evaluation_weights"]
