"""`Settings` and `Fsdp`, which check `Engine`'s keywords, and the checks that other settings share. Needs no torch."""

from __future__ import annotations

import numbers
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from xltrain._utils.console import counted, nearest
from xltrain._utils.urls import checked_url
from xltrain.errors import ConfigError

_SECONDS_PER_UNIT = {"d": 86400.0, "h": 3600.0, "ms": 0.001, "m": 60.0, "s": 1.0}
_DURATION_PART = re.compile(r"\s*(\d+(?:\.\d*)?|\.\d+)\s*(ms|[dhms])\s*")


Limit = int | float | None
"""A count of batches for each process, a fraction of the length, or None for all."""

_COMPILE_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """`Engine`'s keywords that are also config keys, checked and normalised. `Engine` documents each."""

    max_epochs: int | None = None
    max_steps: int | None = None
    max_tokens: int | None = None
    max_time: str | None = None
    global_batch_size: int | None = None
    accumulate_grad_batches: int = 1
    gradient_clip_val: float | None = None
    gradient_clip_algorithm: str = "norm"
    limit_train_batches: Limit = None
    limit_val_batches: Limit = None
    limit_test_batches: Limit = None
    val_check_interval: int | float | str | None = 1.0
    check_val_every_n_epoch: int = 1
    num_sanity_val_steps: int = 2
    overfit_batches: int | float = 0
    fast_dev_run: bool | int = False
    precision: str = "fp32"
    channels_last: bool = False
    matmul_precision: str | None = None
    compile: bool | str = False
    recompute: bool = False
    sync_batchnorm: bool = False
    capture: bool | str = False
    seed: int = 0
    deterministic: bool | str = False
    log_every_n_steps: int = 50
    progress: bool = True
    nonfinite: str = "stop"
    count_flops: bool = False
    peak_tflops: float | None = None
    timeout: str = "30m"
    remote: str | None = None

    def __post_init__(self) -> None:
        values = vars(self)
        for name in ("max_epochs", "max_steps", "max_tokens"):
            if values[name] is not None:
                values[name] = checked_int(name, values[name], 0)
        for name, least in (("accumulate_grad_batches", 1), ("log_every_n_steps", 1), ("seed", 0)):
            values[name] = checked_int(name, values[name], least)
        if self.global_batch_size is not None:
            values["global_batch_size"] = checked_int("global_batch_size", self.global_batch_size, 1, usual=256)
            if self.accumulate_grad_batches > 1:
                raise ConfigError(
                    f"global_batch_size={self.global_batch_size} and accumulate_grad_batches="
                    f"{self.accumulate_grad_batches} both say how large a step is. Set accumulate_grad_batches=1: the "
                    "engine accumulates as many batches as the global batch needs."
                )
        for name in ("limit_train_batches", "limit_val_batches", "limit_test_batches"):
            values[name] = _limit(name, values[name])
        values["overfit_batches"] = _amount("overfit_batches", self.overfit_batches, "batches")
        values["val_check_interval"] = _interval("val_check_interval", self.val_check_interval)
        epochs = checked_int("check_val_every_n_epoch", self.check_val_every_n_epoch, 1)
        values["check_val_every_n_epoch"] = epochs
        if epochs > 1 and not isinstance(self.val_check_interval, float):
            raise ConfigError(
                f"check_val_every_n_epoch={epochs} counts epochs, but val_check_interval={self.val_check_interval} "
                "does not. Set val_check_interval=1.0 or another fraction, or check_val_every_n_epoch=1."
            )
        values["num_sanity_val_steps"] = checked_int("num_sanity_val_steps", self.num_sanity_val_steps, -1)
        if not isinstance(self.fast_dev_run, bool):
            values["fast_dev_run"] = checked_int("fast_dev_run", self.fast_dev_run, 0)
        if self.max_time is not None:
            parse_duration("max_time", self.max_time)
        parse_duration("timeout", self.timeout)
        if self.remote is not None:
            values["remote"] = checked_url("remote", self.remote)
        if autocast := {"bf16-mixed": "bf16", "16-mixed": "fp16"}.get(str(self.precision)):
            raise ConfigError(f"precision={self.precision!r} is Lightning's name. Try precision={autocast}.")
        one_of("precision", self.precision, ("fp32", "bf16", "fp16", "bf16-true"))
        if not isinstance(self.channels_last, bool):
            raise ConfigError(f"channels_last={self.channels_last!r} must be true or false. Try channels_last=true.")
        if self.matmul_precision is not None:
            one_of("matmul_precision", self.matmul_precision, ("highest", "high", "medium"))
        one_of("nonfinite", self.nonfinite, ("stop", "skip"))
        if not isinstance(self.compile, bool):
            one_of("compile", self.compile, _COMPILE_MODES)
        if not isinstance(self.capture, bool) and self.capture != "xla":
            raise ConfigError(f"capture={self.capture!r} must be true, false, or xla for XLA alone. Try capture=true.")
        if not isinstance(self.deterministic, bool) and self.deterministic != "warn":
            raise ConfigError(
                f"deterministic={self.deterministic!r} must be true, false, or warn. Try deterministic=true."
            )
        for name in ("progress", "recompute", "sync_batchnorm", "count_flops"):
            if not isinstance(values[name], bool):
                raise ConfigError(f"{name}={values[name]!r} must be true or false. Try {name}=false.")
        peak = self.peak_tflops
        if peak is not None and not (_is_number(peak) and peak > 0):
            raise ConfigError(f"peak_tflops={peak!r} must be a number above 0. Try peak_tflops=989.")
        clip = self.gradient_clip_val
        if clip is not None and not (_is_number(clip) and clip >= 0):
            raise ConfigError(
                f"gradient_clip_val={clip!r} must be a number above 0, or None for no clipping. Try "
                "gradient_clip_val=1.0."
            )
        one_of("gradient_clip_algorithm", self.gradient_clip_algorithm, ("norm", "value"))
        if clip is None and self.gradient_clip_algorithm == "value":
            raise ConfigError(
                "gradient_clip_algorithm=value needs a bound to clip to. Try gradient_clip_val=1.0, or 0 for none."
            )

    @property
    def compute_precision(self) -> str:
        """The precision that the device is asked for. `bf16-true` needs no autocast, as `fp32` doesn't."""
        return "fp32" if self.precision == "bf16-true" else self.precision

    def with_debugging_applied(self) -> Settings:
        """These settings, with `fast_dev_run` and `overfit_batches` spelled out as limits."""
        batches = int(self.fast_dev_run)
        if batches:
            return replace(
                self,
                max_epochs=1,
                max_steps=None,
                max_tokens=None,
                max_time=None,
                limit_train_batches=batches,
                limit_val_batches=_unless_off(self.limit_val_batches, batches),
                limit_test_batches=_unless_off(self.limit_test_batches, batches),
                val_check_interval=1.0,
                check_val_every_n_epoch=1,
                num_sanity_val_steps=0,
                remote=None,
            )
        if self.overfit_batches:
            val_limit = _unless_off(self.limit_val_batches, self.overfit_batches)
            return replace(self, limit_train_batches=self.overfit_batches, limit_val_batches=val_limit)
        return self


@dataclass(frozen=True)
class Fsdp:
    """Shards weights, gradients and optimizer state over devices (FSDP). Pass it as `Engine(parallel=...)`.

    Args:
        shards: Over how many devices one model, or under `tensor` one slice of it, is sharded; by default, all. It must
            divide their number, and further devices hold replicas.
        blocks: The modules whose weights are all-gathered one at a time: a class, a class's name, a pattern of
            module names such as `"model.layers.*"`, or a list of those. `"auto"` is a Hugging Face model's own list,
            else the items of `ModuleList`s. Weights outside the blocks are gathered for the whole step.
        tensor: Over how many devices each layer of the `plan` is split (tensor parallelism). They share their batches.
        plan: Maps patterns of module names to styles, as in `{"mlp.up": "colwise", "mlp.down": "rowwise"}`. By default
            it is the `tp_plan` of a Hugging Face model, or of any module of the task. The style None leaves it whole.
    """

    shards: int | None = None
    blocks: str | type | Sequence[str | type] = "auto"
    tensor: int = 1
    plan: Mapping[str, str | None] | None = field(default=None, hash=False)

    def __post_init__(self) -> None:
        vars(self)["tensor"] = checked_int("parallel.tensor", self.tensor, 1)
        if self.plan is not None:
            vars(self)["plan"] = _checked_plan(self.plan)
        if self.shards is not None:
            vars(self)["shards"] = checked_int("parallel.shards", self.shards, 1)
        if self.blocks == "auto":
            return
        listed = self.blocks
        if isinstance(listed, str) or not isinstance(listed, Sequence):
            listed = [listed]
        if not all(isinstance(each, (str, type)) for each in listed):
            raise ConfigError(
                f"parallel.blocks={self.blocks!r} must be auto, or names of classes or patterns of module names. Try "
                "parallel.blocks=auto."
            )
        vars(self)["blocks"] = tuple(listed)

    def shards_among(self, devices: int) -> int:
        """Over how many of a run's devices one model, or under `tensor` one slice of it, is sharded.

        Args:
            devices: How many the run has.
        """
        found = f"must divide the number of devices, and this run has {counted(devices, 'device')}"
        if devices % self.tensor:
            fitting = max(each for each in range(1, self.tensor) if devices % each == 0)
            raise ConfigError(
                f"parallel.tensor={self.tensor} {found}. Try parallel.tensor={fitting}, or more devices, as with "
                f"accel.processes={self.tensor}."
            )
        most = devices // self.tensor
        shards = self.shards or most
        if most % shards:
            times = f" times parallel.tensor={self.tensor}" if self.tensor > 1 else ""
            raise ConfigError(f"parallel.shards={shards}{times} {found}. Try parallel.shards={most}.")
        return shards

    @staticmethod
    def gather(task: Any) -> None:
        """Unshard a task that a run has sharded, on the CPU of each process. All processes must call it.

        Args:
            task: The task. If it is not sharded over processes, nothing happens.
        """
        sharded_model = vars(task).get(SHARDED_MODEL)
        if sharded_model is not None:
            sharded_model.gather()


SHARDED_MODEL = "_xltrain_sharded_model"
"""The attribute in which a task that FSDP2 has sharded keeps its `ShardedModel`, from one run to the next."""


def _checked_plan(plan: object) -> dict[str, str | None]:
    if isinstance(plan, Mapping) and all(isinstance(each, str) for each in (*plan, *filter(None, plan.values()))):
        return dict(plan)
    raise ConfigError(
        f"parallel.plan={plan!r} must map names of modules to the names of styles, or be null for the model's own. "
        "In a shell it needs quotes, as in 'parallel.plan={mlp.up:colwise,mlp.down:rowwise}'."
    )


def as_fsdp(parallel: object) -> Fsdp | None:
    """The value of `Engine(parallel=...)`, with None for `replicate`."""
    if isinstance(parallel, Fsdp):
        return parallel
    one_of("parallel", parallel, ("replicate", "fsdp"))
    if parallel == "fsdp":
        return Fsdp()
    return None


def parse_duration(name: str, text: object) -> float:
    """The seconds in `text`, which is the value of the setting `name`."""
    if isinstance(text, str) and not _DURATION_PART.sub("", text):
        seconds = sum(float(number) * _SECONDS_PER_UNIT[unit] for number, unit in _DURATION_PART.findall(text))
        if seconds > 0:
            return seconds
    raise ConfigError(
        f'{name}={text!r} must be a duration above zero, with units. Write it like "90s", "20m" or "1h30m".'
    )


def format_duration(seconds: float) -> str:
    """`seconds`, rounded, in the form that `parse_duration` reads."""
    if seconds < 59.5:
        return f"{seconds:.2g}s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}h{minutes % 60:02}m" if minutes >= 60 else f"{minutes}m{rest:02}s"


def checked_int(name: str, value: Any, least: int, usual: int | None = None) -> int:
    """`value`, of the setting `name`, as an int. Whole floats pass, as YAML's `1e3` is one. Errors suggest `usual`."""
    if _is_number(value) and value >= least and float(value).is_integer():
        return int(value)
    example = value if isinstance(value, str) and value.isdecimal() and int(value) >= least else usual or max(least, 1)
    raise ConfigError(f"{name}={value!r} must be a whole number, {least} or more. Try {name}={example}.")


def one_of(name: str, value: Any, options: Sequence[str]) -> None:
    """Refuse a `value` of the setting `name` that is not among `options`."""
    if value not in options:
        raise ConfigError(
            f"{name}={value!r} must be one of {', '.join(options)}. Try {name}={nearest(str(value), options, 0)}."
        )


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _amount(name: str, value: Any, unit: str) -> int | float:
    """An int for a count, a float for a fraction."""
    if _is_number(value) and value >= 0:
        if value >= sys.maxsize:
            return sys.maxsize
        if isinstance(value, numbers.Integral) or value == 0 or (value > 1 and float(value).is_integer()):
            return int(value)
        if value <= 1:
            return float(value)
    raise ConfigError(
        f"{name}={value!r} must be a whole number of {unit} or a fraction up to 1.0. Try {name}=100 or {name}=0.25."
    )


def _limit(name: str, value: Any) -> Limit:
    if value is None:
        return None
    amount = _amount(name, value, "batches")
    if amount == sys.maxsize or (isinstance(amount, float) and amount == 1):
        return None
    return amount


def _interval(name: str, value: Any) -> int | float | str | None:
    if value is None:
        return None
    if isinstance(value, str):
        parse_duration(name, value)
        return value
    amount = _amount(name, value, "steps")
    if amount:
        return amount
    raise ConfigError(f"{name}={value!r} must be above 0. To turn validation off, use limit_val_batches=0.")


def _unless_off(limit: Limit, replacement: Limit) -> Limit:
    """`replacement`, unless `limit` turns its stage off."""
    if limit == 0:
        return 0
    return replacement
