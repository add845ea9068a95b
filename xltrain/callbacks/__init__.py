"""The callbacks that ship with xltrain."""

from xltrain.callbacks._tensorboard import TensorBoard
from xltrain.callbacks.checkpoint import Checkpoint
from xltrain.callbacks.early_stopping import EarlyStopping
from xltrain.callbacks.ema import EMA
from xltrain.callbacks.profiler import Profiler
from xltrain.callbacks.progress import Progress

__all__ = ["EMA", "Checkpoint", "EarlyStopping", "Profiler", "Progress", "TensorBoard"]
