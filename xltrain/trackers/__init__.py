"""The trackers that ship with xltrain."""

from xltrain.trackers._tensorboard import TensorBoard

__all__ = ["TensorBoard"]
