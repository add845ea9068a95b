"""The devices that a run can compute on. Constructing an accelerator starts nothing; the engine does that."""

from __future__ import annotations

import torch

from xltrain.accel.base import Accelerator
from xltrain.accel.cpu import Cpu
from xltrain.accel.cuda import Gpu
from xltrain.accel.detect import count_tpu_chips, has_xla
from xltrain.accel.types import Generator, ProcessInfo, Report, RunOptions, Scalar, Splitter, Stepper
from xltrain.accel.xla.accelerator import Tpu, XlaCpu
from xltrain.errors import ConfigError
from xltrain.settings import one_of

__all__ = [
    "Accelerator",
    "Cpu",
    "Generator",
    "Gpu",
    "ProcessInfo",
    "Report",
    "RunOptions",
    "Scalar",
    "Splitter",
    "Stepper",
    "Tpu",
    "XlaCpu",
    "choose",
]

_CLASSES: dict[str, type[Accelerator]] = {"cpu": Cpu, "gpu": Gpu, "tpu": Tpu, "xla_cpu": XlaCpu}
_OPTION_APPLIES_TO = {"processes": ("cpu", "gpu"), "devices": ("xla_cpu",)}


def choose(name: str, processes: int | None = None, devices: int | None = None) -> Accelerator:
    """The accelerator called `name`.

    Args:
        name: `cpu`, `gpu`, `tpu` or `xla_cpu`; or `auto`, for a TPU if there is one, else the GPUs, else the CPU.
        processes: How many processes this host runs, for `cpu` and `gpu`.
        devices: How many devices to simulate, for `xla_cpu`.
    """
    one_of("accel", name, ("auto", *_CLASSES))
    if name == "auto":
        name = _best_available()
    options = {key: value for key, value in (("processes", processes), ("devices", devices)) if value is not None}
    for key, value in options.items():
        if name not in _OPTION_APPLIES_TO[key]:
            others = " or ".join(f"accel={other}" for other in _OPTION_APPLIES_TO[key])
            raise ConfigError(f"accel.{key}={value} does not apply to accel={name}. Leave it out, or use {others}.")
    return _CLASSES[name](**options)


def _best_available() -> str:
    if has_xla() and count_tpu_chips():
        return "tpu"
    if torch.cuda.device_count():
        return "gpu"
    return "cpu"
