"""Saving and loading checkpoints. The names in `__all__` are public, for callbacks that save in a way of their own.

Saving: `state` collects a run's state, `retention` decides which files stay, and `formats` writes each as a
`single_file` or, under FSDP, as a `sharded` folder. Loading: `resolve` finds and reads the checkpoint that a setting
names, and `weights` matches it to the task. `lightning_file` reads the weights of a Lightning `.ckpt`.
"""

from xltrain._utils.weight_names import match_names
from xltrain.checkpoint.retention import Retention
from xltrain.checkpoint.state import with_evaluation_weights
from xltrain.checkpoint.weights import FrozenWeights

__all__ = ["FrozenWeights", "Retention", "match_names", "with_evaluation_weights"]
