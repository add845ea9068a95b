"""Where a run computes. Making an accelerator starts nothing; the engine does that."""

from xltrain.accel._base import Accelerator
from xltrain.accel._choice import choose
from xltrain.accel._cpu import Cpu
from xltrain.accel._cuda import Gpu
from xltrain.accel._generators import Generator
from xltrain.accel._types import OptimizerStep, ProcessInfo, Report, RunOptions, Scalar, Splitter
from xltrain.accel.xla._devices import Tpu, XlaCpu

__all__ = [
    "Accelerator",
    "Cpu",
    "Generator",
    "Gpu",
    "OptimizerStep",
    "ProcessInfo",
    "Report",
    "RunOptions",
    "Scalar",
    "Splitter",
    "Tpu",
    "XlaCpu",
    "choose",
]
