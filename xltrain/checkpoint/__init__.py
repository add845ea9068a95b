"""Checkpoints. What is named here serves a callback that saves in a way of its own."""

from xltrain._utils.weight_names import match_names
from xltrain.checkpoint._frozen import FrozenWeights
from xltrain.checkpoint._retention import Retention
from xltrain.checkpoint._state import with_evaluation_weights

__all__ = ["FrozenWeights", "Retention", "match_names", "with_evaluation_weights"]
