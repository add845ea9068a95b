"""The private names of FSDP2 and `DTensor` that `parallel=fsdp` needs on GPUs and the CPU, and the patch of `DTensor`.

Most accessors check nothing, so the strategy calls `require_fsdp_internals` before it touches the task.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from xltrain._compat.modules import require_module_internals
from xltrain._compat.patches import patched
from xltrain._compat.private import required, unsupported

_FEATURE = "parallel=fsdp"
_NEEDED = (
    "torch.distributed.fsdp:FSDPModule._get_fsdp_state",
    "torch.distributed.tensor:DTensor._local_tensor",
    "torch.utils._pytree:tree_map",
    # The leaves of a loss's autograd graph say which parameters it has used.
    "torch._C:_functions.AccumulateGrad.variable",
)
_READ_METHODS = (
    "torch.distributed.tensor:DTensor.item",
    "torch.distributed.tensor:DTensor.tolist",
    "torch.distributed.tensor:DTensor.__float__",
    "torch.distributed.tensor:DTensor.__int__",
    "torch.distributed.tensor:DTensor.__bool__",
)

_dtensor_patches = contextlib.ExitStack()
"""Holds the patches of `DTensor`. No run closes it: see `install_dtensor_patches`."""


def require_fsdp_internals() -> None:
    """Refuse `parallel=fsdp` if this release of torch lacks a private name that it needs."""
    require_module_internals(_FEATURE)
    for name in _NEEDED:
        required(name, _FEATURE)


class AllGatherInputs:
    """The flat, padded buffers from which FSDP2 all-gathers a module's sharded parameters.

    Each parameter starts as a view of its buffer. After `param.data = ...` it is not, and FSDP2 would go on gathering
    the old values. `trained_params` are those that the task has, in the same memory as FSDP2's `sharded_params`.
    """

    def __init__(self, fsdp_module: Any, sharded_params: list[Any], trained_params: list[Any]) -> None:
        self._pairs: list[tuple[Any, Any]] = []
        if not sharded_params:
            return
        group = _attribute(fsdp_module._get_fsdp_state(), "_fsdp_param_group")
        by_id = {id(_attribute(each, "sharded_param")): each for each in _attribute(group, "fsdp_params")}
        self._pairs = [(trained, by_id[id(each)]) for trained, each in zip(trained_params, sharded_params, strict=True)]
        for _, fsdp_param in self._pairs:
            _attribute(fsdp_param, "_sharded_param_data")
            _attribute(fsdp_param, "reset_sharded_param")

    def follow_data_assignments(self) -> None:
        """Point each buffer at the memory that its parameter has now, or at a padded copy of that."""
        for param, fsdp_param in self._pairs:
            shard, buffer = param._local_tensor, fsdp_param._sharded_param_data
            if shard.numel() and shard.data_ptr() != buffer.data_ptr():
                fsdp_param._sharded_param_data = shard.detach().view(-1)
                if shard.numel() < buffer.numel():
                    padding = buffer.numel() - shard.numel()
                    fsdp_param._sharded_param_data = nn.functional.pad(shard.view(-1), (0, padding))
                # FSDP2's lazy initialization, in the module's first call, would move the shard once more.
                fsdp_param.reset_sharded_param = lambda: None


class FusedKernelsOnShards(TorchFunctionMode):
    """A context in which the fused kernels of SGD and Adagrad, which `DTensor` lacks, get this rank's shards."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ in ("_fused_sgd_", "_fused_adagrad_"):
            args = map_arguments(lambda value: getattr(value, "_local_tensor", value), args)
        return func(*args, **kwargs or {})


def set_local_tensor(dtensor: Any, shard: Tensor) -> None:
    """Make `shard` this rank's part of `dtensor`, without a copy."""
    dtensor._local_tensor = shard


def map_arguments(function: Callable[[Any], Any], arguments: Any) -> Any:
    """Apply `function` to each leaf of the nested arguments of a torch operation."""
    return torch.utils._pytree.tree_map(function, arguments)


def rnn_weight_refresher(rnn: nn.RNNBase) -> Callable[[], None]:
    """A function that rebuilds the list of its parameters that `rnn` has cached."""
    refresh = required("torch.nn:RNNBase._init_flat_weights", f"{_FEATURE} with a recurrent layer")
    return functools.partial(refresh, rnn)


def install_dtensor_patches(
    wrap_read: Callable[[str, Callable[[Any], Any]], Callable[[Any], Any]], set_data: Callable[[Any, Tensor], None]
) -> None:
    """Replace `item` and its relatives with `wrap_read(name, original)`, and the setter of `.data` with `set_data`.

    These patches outlast the run. The task stays sharded after it, and a tensor that was computed from a parameter,
    such as a callback's running average, stays a `DTensor` even after `Fsdp.gather`. Without the patch, its
    `norm().item()` would silently be one rank's part.

    A subclass is no use: FSDP2 creates the parameters and gradients, and every operation returns a plain `DTensor`.
    A `TorchFunctionMode` would slow down every operation on its thread, and would have to outlast the run just as well.
    """
    for name in _READ_METHODS:
        _dtensor_patches.enter_context(patched(name, functools.partial(wrap_read, name.rpartition(".")[2])))
    data = "torch.distributed.tensor:DTensor.data"
    _dtensor_patches.enter_context(patched(data, lambda original: property(original.__get__, set_data)))


def _attribute(owner: Any, name: str) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError as error:
        raise unsupported(f"torch.distributed.fsdp.{type(owner).__name__}.{name}", _FEATURE) from error
