"""Checks the arguments of Lightning's `Trainer` that the engine spells differently, and translates them."""

from __future__ import annotations

import os
from datetime import timedelta
from typing import Any

from xltrain import ConfigError, accel

PRECISIONS = {
    "32-true": "fp32",
    "64-true": "fp32",
    "bf16-mixed": "bf16",
    "16-mixed": "fp16",
    "bf16-true": "bf16-true",
}
"""Lightning's names, and the engine's."""
_SHORT_PRECISIONS = {"None": "32-true", "32": "32-true", "64": "64-true", "16": "16-mixed", "bf16": "bf16-mixed"}

_REMEDIES = {
    "strategy": "Leave it out: several processes train data parallel by themselves. For FSDP, give an "
    'xltrain.lightning.LightningTask to Engine(parallel="fsdp").',
    "profiler": "Pass callbacks=[xltrain.callbacks.Profiler()] to an Engine, or use debug=profile.",
    "plugins": "Leave them out. Choose the precision by name, and start several processes with torchrun.",
    "model_registry": "Upload trainer.checkpoint_callback.best_model_path after the fit.",
}


def refuse_unless(name: str, value: Any, *defaults: Any) -> None:
    """Refuse an argument that is served only with its default."""
    if not any(value is each or (type(value) is type(each) and value == each) for each in defaults):
        shown = repr(value) if isinstance(value, (str, int)) else type(value).__name__
        raise ConfigError(f"xltrain doesn't serve Trainer({name}={shown}). {_REMEDIES[name]}")


def precision_name(precision: Any) -> str:
    name = _SHORT_PRECISIONS.get(str(precision), str(precision))
    if name not in PRECISIONS:
        raise ConfigError(
            f"precision={precision!r} must be one of {', '.join(PRECISIONS)}. Try precision='bf16-mixed'."
        )
    return name


def choose_accelerator(accelerator: Any, devices: Any) -> tuple[accel.Accelerator, int | None]:
    """The engine's accelerator, and how many devices this host must have, if the user has said."""
    count = _device_count(devices)
    if isinstance(accelerator, accel.Accelerator):
        return accelerator, count
    if not isinstance(accelerator, str):
        raise ConfigError(f"xltrain doesn't serve Trainer(accelerator={type(accelerator).__name__}). Name one: 'gpu'.")
    name = {"cuda": "gpu", "xla": "tpu"}.get(accelerator, accelerator)
    if name == "xla_cpu" or (name == "tpu" and count and os.environ.get("PJRT_DEVICE") == "CPU"):
        return accel.choose("xla_cpu", devices=count), count
    chosen = accel.choose(name)
    if count is not None and isinstance(chosen, (accel.Cpu, accel.Gpu, accel.Xpu, accel.TorchTpu)):
        launched = int(os.environ.get("LOCAL_WORLD_SIZE", os.environ.get("WORLD_SIZE", 1)))
        if count != launched:
            raise ConfigError(
                f"devices={devices!r} needs a process for each, but this host runs {launched}, and xltrain's Trainer "
                f"launches none itself. Start the script with torchrun --nproc-per-node={count} SCRIPT.py."
            )
        chosen = type(chosen)(processes=count)
    return chosen, count


def _device_count(devices: Any) -> int | None:
    if devices in ("auto", -1, "-1"):
        return None
    count = devices
    if isinstance(devices, str) and devices.isdecimal():
        count = int(devices)
    elif isinstance(devices, (list, tuple)) and list(devices) == list(range(len(devices))):
        count = len(devices)
    if type(count) is not int or count < 1:
        raise ConfigError(
            f"devices={devices!r} must be 'auto' or a number above 0. To choose among GPUs, set CUDA_VISIBLE_DEVICES."
        )
    return count


def batch_limit(name: str, value: Any) -> int | float:
    """An int for a number of batches, or a float for a fraction of them."""
    if value is None:
        return 1.0
    if isinstance(value, (int, float)) and value >= 0 and (value <= 1 or float(value).is_integer()):
        return value if 0 < value <= 1 else int(value)
    raise ConfigError(f"{name}={value!r} must be a whole number of batches or a fraction up to 1.0. Try {name}=100.")


def seconds(name: str, value: str | timedelta | dict[str, int]) -> float:
    """A duration in one of Lightning's three forms."""
    try:
        if isinstance(value, str):
            days, hours, minutes, rest = map(int, value.split(":"))
            value = timedelta(days=days, hours=hours, minutes=minutes, seconds=rest)
        return (timedelta(**value) if isinstance(value, dict) else value).total_seconds()
    except (ValueError, TypeError, AttributeError):
        raise ConfigError(
            f"{name}={value!r} must be a timedelta, a dict of its arguments, or 'DD:HH:MM:SS'. Try '00:01:30:00'."
        ) from None


def whole_number(name: str, value: Any, least: int) -> None:
    if value is not None and (type(value) is not int or value < least):
        raise ConfigError(f"{name}={value!r} must be a whole number, {least} or more. Try {name}=1.")
