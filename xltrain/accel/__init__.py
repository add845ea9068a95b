"""Where a run computes. Making an accelerator starts nothing; the engine does that."""

from __future__ import annotations

from xltrain._settings import one_of
from xltrain.accel._base import Accelerator
from xltrain.accel._cpu import Cpu
from xltrain.accel._cuda import Gpu
from xltrain.accel._xla import Tpu, XlaCpu
from xltrain.errors import ConfigError

__all__ = ["Accelerator", "Cpu", "Gpu", "Tpu", "XlaCpu", "choose"]

_KINDS: dict[str, type[Accelerator]] = {"cpu": Cpu, "gpu": Gpu, "tpu": Tpu, "xla_cpu": XlaCpu}


def choose(name: str, processes: int | None = None, devices: int | None = None) -> Accelerator:
    """The accelerator called `name`. `"auto"` is a TPU if there is one, else the GPUs, else the CPU."""
    one_of("accel", name, ("auto", *_KINDS))
    if name == "auto":
        name = next(name for name in ("tpu", "gpu", "cpu") if _KINDS[name]._present())
    kind = _KINDS[name]
    options = {key: value for key, value in (("processes", processes), ("devices", devices)) if value is not None}
    for key, value in options.items():
        if key not in kind._options:
            takers = " or ".join(f"accel={other}" for other in _KINDS if key in _KINDS[other]._options)
            raise ConfigError(f"accel.{key}={value} does not apply to accel={name}. Leave it out, or use {takers}.")
    return kind(**options)
