"""From an accelerator's name to the accelerator."""

from __future__ import annotations

import torch

from xltrain.accel._base import Accelerator
from xltrain.accel._cpu import Cpu
from xltrain.accel._cuda import Gpu
from xltrain.accel._presence import has_xla, tpu_chips
from xltrain.accel.xla._devices import Tpu, XlaCpu
from xltrain.errors import ConfigError
from xltrain.settings import one_of

_CLASSES: dict[str, type[Accelerator]] = {"cpu": Cpu, "gpu": Gpu, "tpu": Tpu, "xla_cpu": XlaCpu}
_TAKERS = {"processes": ("cpu", "gpu"), "devices": ("xla_cpu",)}


def choose(name: str, processes: int | None = None, devices: int | None = None) -> Accelerator:
    """The accelerator called `name`.

    Args:
        name: `cpu`, `gpu`, `tpu` or `xla_cpu`; or `auto`, for a TPU if there is one, else the GPUs, else the CPU.
        processes: How many processes this host runs, for `cpu` and `gpu`.
        devices: How many devices to make, for `xla_cpu`.
    """
    one_of("accel", name, ("auto", *_CLASSES))
    if name == "auto":
        name = _best_present()
    options = {key: value for key, value in (("processes", processes), ("devices", devices)) if value is not None}
    for key, value in options.items():
        if name not in _TAKERS[key]:
            takers = " or ".join(f"accel={taker}" for taker in _TAKERS[key])
            raise ConfigError(f"accel.{key}={value} does not apply to accel={name}. Leave it out, or use {takers}.")
    return _CLASSES[name](**options)


def _best_present() -> str:
    if has_xla() and tpu_chips():
        return "tpu"
    if torch.cuda.device_count():
        return "gpu"
    return "cpu"
