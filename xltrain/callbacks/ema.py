"""The `EMA` callback: an exponential moving average of the weights, which validation uses in their place."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize
from torch.optim.swa_utils import get_ema_multi_avg_fn

from xltrain._compat.spectral_norm import SpectralNorm, spectral_norms
from xltrain._utils.parameters import refuse_lazy_modules
from xltrain.checkpoint import match_names
from xltrain.errors import ConfigError
from xltrain.hooks import Callback, Run

_POWER_ITERATIONS = 50

_ema_function = functools.lru_cache(maxsize=8)(get_ema_multi_avg_fn)

_Readers = dict[int, Callable[[], Tensor]]
"""By the id of a weight, a function that gives its present value."""


class EMA(Callback):
    """After each step, `average = decay * average + (1 - decay) * weights`, starting from the first weights.

    Validation and `best.pt` use the averages. The task, and `last.pt`, keep the trained weights.

    Args:
        decay: From 0 to below 1. The average covers about the last `1 / (1 - decay)` steps.
        buffers: Whether to average all floating-point buffers. Either way, running statistics such as BatchNorm's are
            averaged, and spectral norm's vectors are estimated anew for the averaged weights.
    """

    def __init__(self, decay: float, buffers: bool = False) -> None:
        if isinstance(decay, bool) or not isinstance(decay, (int, float)) or not 0 <= decay < 1:
            raise ConfigError(f"decay={decay!r} must be at least 0 and below 1. Try decay=0.999.")
        if not isinstance(buffers, bool):
            raise ConfigError(f"buffers={buffers!r} must be true or false. Try buffers=true.")
        self.decay = decay
        self._with_buffers = buffers
        self._readers: dict[str, Callable[[], Tensor]] = {}
        self._averages: dict[str, Tensor] = {}
        self._parameters: set[str] = set()
        self._norms: list[SpectralNorm] = []
        self._aliases: dict[str, str] = {}
        """Maps each name of a tied weight to its first name, under which it is averaged once."""

    def on_start(self, run: Run) -> None:
        if run.stage != "train":
            return
        refuse_lazy_modules(run.task, "EMA needs")
        readers = _parameter_readers(run) | _buffer_readers(run.task, self._with_buffers)
        self._norms = spectral_norms(run.task)
        entries = run.task.state_dict(keep_vars=True).items()
        weights = {name: each for name, each in entries if id(each) in readers and each.is_floating_point()}
        for norm in self._norms:  # The mean of unit vectors is shorter than one.
            weights.pop(norm.u, None)
            weights.pop(norm.v, None)
        first_names = {id(weight): name for name, weight in reversed(weights.items())}
        self._aliases = {name: first_names[id(weight)] for name, weight in weights.items()}
        self._readers = {name: readers[id(weights[name])] for name in self._aliases.values()}
        self._parameters = {name for name in self._readers if isinstance(weights[name], nn.Parameter)}
        # In half precision, a small step of the average would round to nothing.
        # `* 1` forces new memory. On XLA a copy shares its weight's buffer, which its first update would consume.
        self._averages = {
            name: weights[name].detach().to(torch.promote_types(weights[name].dtype, torch.float32)) * 1
            for name in self._readers
        }
        run.accel.flush()

    def on_update(self, run: Run) -> None:
        # Under FSDP the parameters are DTensors and the buffers are not, and one foreach call can't take both.
        for names in (self._parameters, self._averages.keys() - self._parameters):
            averages = {name: average for name, average in self._averages.items() if name in names}
            weights = [self._readers[name]().to(average.dtype) for name, average in averages.items()]
            if averages:
                _ema_function(self.decay)(list(averages.values()), weights, None)

    def evaluation_weights(self) -> dict[str, Tensor]:
        weights = {alias: self._averages[name] for alias, name in self._aliases.items()}
        for norm in self._norms:
            if norm.weight in weights:
                weights |= _singular_vectors(norm, weights[norm.weight])
        return weights

    def state_dict(self) -> dict[str, Any]:
        return {"averages": self._averages}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved = match_names(state["averages"], self._averages)
        for name in self._averages.keys() & saved.keys():
            if self._averages[name].is_contiguous():
                self._averages[name] = saved[name].contiguous().to(self._averages[name].device)
            else:  # In another layout than its weight's, the average would be slower, and round differently.
                self._averages[name].copy_(saved[name])
        # A parameter that joined an optimizer in mid-run has no average in the unbroken run either.
        for name in self._parameters - saved.keys():
            del self._averages[name], self._readers[name]
        self._parameters &= saved.keys()
        self._aliases = {alias: name for alias, name in self._aliases.items() if name in self._averages}


def _parameter_readers(run: Run) -> _Readers:
    params = [param for each in run.optimizers for group in each.param_groups for param in group["params"]]
    return {id(param): param.detach for param in params}


def _buffer_readers(task: nn.Module, everything: bool) -> _Readers:
    """For running statistics, such as BatchNorm's `running_mean`; or for `everything` that can be averaged."""
    # A module may assign its buffer anew at each step. And a mask's infinities have no average.
    return {
        id(buffer): functools.partial(getattr, module, name)
        for module in task.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if everything or name.startswith("running_")
        if buffer.layout == torch.strided and buffer.is_floating_point() and buffer.cpu().isfinite().all()
    }


@torch.no_grad()
def _singular_vectors(norm: SpectralNorm, weight: Tensor) -> dict[str, Tensor]:
    """Spectral norm's vectors for the averaged `weight`, by power iteration from those of the trained weight."""
    if hasattr(weight, "full_tensor"):  # A DTensor.
        weight = weight.full_tensor()
    if weight.device.type == "xla":  # XLA would compile the unrolled loop.
        weight = weight.cpu()
    matrix = weight.movedim(norm.dim, 0).flatten(1)
    u = norm.current_u().to(matrix.device).to(matrix.dtype)
    for _ in range(_POWER_ITERATIONS):
        v = normalize(u @ matrix, dim=0)
        u = normalize(matrix @ v, dim=0)
    return {norm.u: u, norm.v: v}
