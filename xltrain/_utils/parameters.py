"""What a task's parameters must be before the first step: initialized, and in fp32 where they are trained.

In bf16 or fp16, most updates are smaller than a weight's rounding, and are lost.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from xltrain._utils.weight_names import match_names
from xltrain.errors import ConfigError

_HALF = (torch.bfloat16, torch.float16)
_BUILT_IN = "_xltrain_built_in"
"""An attribute of a task from `to_master_weights` until its fit: the dtype that its trained weights had."""


class MasterWeights:
    """Converts a task's half-precision weights to fp32 for training, unless `precision` is `bf16-true`.

    If all of them are frozen, as under LoRA, they stay as they are, and must then stay frozen.
    """

    def __init__(self, task: nn.Module, precision: str, say: Callable[[str], None]) -> None:
        half = half_parameters(task)
        trained = [param for param in half.values() if param.requires_grad]
        self.frozen_half: dict[str, nn.Parameter] = {}
        """The parameters that stay in half precision because nothing trains them."""
        if needs_master_weights(task, precision):
            to_master_weights(task, Tensor.to)
        built_in = vars(task).pop(_BUILT_IN, None)
        self._converted = built_in is not None
        if precision == "bf16-true" and not half:
            raise ConfigError(
                f"precision=bf16-true trains weights in the type that they have, but {type(task).__name__} has none "
                "in bf16. Load or convert it with .bfloat16(), or use precision=bf16 for mixed precision."
            )
        if self._converted:
            stored = str(built_in).removeprefix("torch.")
            say(f"precision: the {stored} weights are now fp32, to keep small updates; bf16-true leaves them as loaded")
        self._keeps_half = bool(half) and not trained and precision != "bf16-true"
        if self._keeps_half:
            say("precision: the frozen weights stay in half precision, as loaded; the trained ones are fp32")
        self._task = task

    def find_frozen_half(self) -> None:
        """Call it once the task is on its device, since moving it may replace its parameters."""
        if self._keeps_half:
            self.frozen_half = half_parameters(self._task)

    def unfrozen_half_error(self) -> ConfigError | None:
        """The error to raise if a parameter that was left in half precision has been unfrozen, else None."""
        name = next((name for name, param in self.frozen_half.items() if param.requires_grad), None)
        if name is None:
            return None
        return ConfigError(
            f"{name} was frozen when the fit began and is trained now, but it is {self.frozen_half[name].dtype}, "
            "which loses small updates. Call .float() on the model when you build it, or set precision=bf16-true."
        )

    @contextlib.contextmanager
    def explaining_dtype_errors(self) -> Iterator[None]:
        """Explain the error of a step that gives the converted weights a half-precision input."""
        try:
            yield
        except RuntimeError as error:
            if not (self._converted and re.search("BFloat16|Half", str(error)) and "type" in str(error)):
                raise
            raise ConfigError(
                f"The weights were made fp32 for training, and the step then failed: {error}. Give the model fp32 "
                "inputs, use precision=bf16 for mixed precision, or precision=bf16-true to keep the weights as loaded."
            ) from error


def needs_master_weights(task: nn.Module, precision: str) -> bool:
    """Whether a fit converts the task to fp32."""
    return precision != "bf16-true" and any(param.requires_grad for param in half_parameters(task).values())


def to_master_weights(task: nn.Module, cast: Callable[[Tensor, torch.dtype], Tensor]) -> None:
    """The conversion of `MasterWeights`, which a build may do ahead of it."""
    vars(task)[_BUILT_IN] = next(param.dtype for param in half_parameters(task).values() if param.requires_grad)
    to_fp32(task, cast)


def half_parameters(task: nn.Module) -> dict[str, nn.Parameter]:
    """Those in bf16 or fp16, by name."""
    return {name: param for name, param in task.named_parameters() if param.dtype in _HALF}


def to_fp32(task: nn.Module, cast: Callable[[Tensor, torch.dtype], Tensor] = Tensor.to) -> Callable[[], None]:
    """Convert the bf16 and fp16 weights to fp32 in place, and return the function that undoes it.

    The frozen ones and the buffers go along, as an fp32 layer can't take the output of a bf16 one.
    """
    half_dtypes = {name: each.dtype for name, each in _weights(task).items() if each.dtype in _HALF}

    def convert(dtypes: Mapping[str, torch.dtype]) -> None:
        weights = _weights(task)  # Moving the task to a device replaces its buffers.
        for name, dtype in dtypes.items():
            weights[name].grad = None
            weights[name].data = cast(weights[name].data, dtype)

    convert(dict.fromkeys(half_dtypes, torch.float32))
    return lambda: convert(half_dtypes)


def _weights(task: nn.Module) -> dict[str, Tensor]:
    return dict((*task.named_parameters(), *task.named_buffers()))


def would_round(task: nn.Module, saved: Mapping[str, Any]) -> bool:
    """Whether `saved` has fp32 values for parameters that the task holds in half precision."""
    half = half_parameters(task)
    if not half:
        return False
    saved = match_names(saved, task.state_dict(keep_vars=True))
    return any(getattr(saved.get(name), "dtype", None) == torch.float32 for name in half)


def params_of(optimizer: Optimizer, *others: Optimizer) -> list[Tensor]:
    """The parameters of all groups. Don't change or keep the list: to save a copy in each step, it may be a group's."""
    groups = optimizer.param_groups
    for other in others:
        groups = groups + other.param_groups
    if len(groups) == 1:
        return groups[0]["params"]
    return [param for group in groups for param in group["params"]]


def refuse_lazy_modules(task: nn.Module, who_needs: str) -> None:
    """Raise if a weight of `task` has no shape yet."""
    for name, value in (*task.named_parameters(), *task.named_buffers()):
        if nn.parameter.is_lazy(value):
            raise ConfigError(
                f"{who_needs} the weights before the first step, but {name} belongs to a lazy module, and has no "
                "shape yet. Call the model once on an example in __init__, or give the layer its input size."
            )
