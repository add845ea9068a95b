"""The callbacks that ship with xltrain."""

from xltrain.callbacks._checkpoint import Checkpoint
from xltrain.callbacks._early_stopping import EarlyStopping
from xltrain.callbacks._ema import EMA
from xltrain.callbacks._profiler import Profiler
from xltrain.callbacks._progress import Progress
from xltrain.callbacks._tensorboard import TensorBoard

__all__ = ["EMA", "Checkpoint", "EarlyStopping", "Profiler", "Progress", "TensorBoard"]
