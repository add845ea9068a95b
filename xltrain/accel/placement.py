"""Moves a model and its optimizer state to a device, and converts them to the channels-last memory format.

`Module.to` alone can untie weights and replace parameter objects. The functions here keep both intact, or refuse.
"""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from xltrain._compat.modules import buffers_of, copy_gradient_hooks, parameters_of, require_module_internals
from xltrain._utils.batches import is_dense
from xltrain._utils.parameters import params_of
from xltrain.errors import ConfigError

_CHANNELS_LAST_BY_NDIM = {4: torch.channels_last, 5: torch.channels_last_3d}
_VIEW_ERRORS = ("view size is not compatible", "Cannot view a tensor with shape")


def move_module(task: nn.Module, device: torch.device) -> None:
    """`task.to(device)`, but tied weights stay tied, and each parameter stays the same object.

    `to` alone gives each module that shares a buffer its own copy. To and from XLA it does that to parameters too, so
    an optimizer that was built earlier would keep training the old ones.
    """
    stays_on_host = device.type == "cpu" and all(tensor.is_cpu for tensor in _weights(task).values())
    if stays_on_host and not torch.__future__.get_overwrite_module_params_on_conversion():
        task.to(device)  # This replaces no weight, but a module may keep other tensors, as a torchmetrics metric does.
        return
    require_module_internals("Moving the model to another device")
    aliases = list(_aliases_lost_by_moving(task, device))
    # The modules' own dicts are written to, as `setattr` would turn a buffer of class `Parameter` into a parameter.
    entries = [
        (table, name, tensor)
        for module in task.modules()
        for table in (parameters_of(module), buffers_of(module))
        for name, tensor in table.items()
        if tensor is not None
    ]
    task.to(device)
    moved: dict[int, Tensor] = {}
    for table, name, old in entries:
        new = table[name]
        if id(old) not in moved:
            is_swapped = isinstance(old, nn.Parameter) and new is not old and _swap_into(old, new)
            moved[id(old)] = old if is_swapped else new
        table[name] = moved[id(old)]
    if aliases:
        weights = _weights(task)
        names = [view.name for alias in aliases for view in (alias.first, alias.second)]
        _lost_aliases[task] = aliases, {name: weights[name] for name in names}


def _weights(task: nn.Module) -> dict[str, Tensor]:
    return dict((*task.named_parameters(), *task.named_buffers()))


def _swap_into(old: nn.Parameter, new: Tensor) -> bool:
    """Give `old` the data of `new`. Returns False if an autograd graph, a view or a weak reference prevents that."""
    spare = nn.Parameter(new.detach(), old.requires_grad)
    try:
        torch.utils.swap_tensors(old, spare)
    except RuntimeError:
        copy_gradient_hooks(old, new)
        return False
    old.__class__, old.__dict__, old.grad = spare.__class__, spare.__dict__, new.grad
    copy_gradient_hooks(old, old)  # Autograd attaches hooks to the underlying tensor, which has just been replaced.
    return True


def move_optimizer_state(optimizer: Optimizer) -> None:
    """Move state that an optimizer created before its parameters were moved, as Adagrad does."""
    on_another_device = any(
        isinstance(value, Tensor) and name != "step" and value.device != param.device
        for param, state in optimizer.state.items()
        if isinstance(param, Tensor)
        for name, value in state.items()
    )
    if on_another_device:
        optimizer.load_state_dict(optimizer.state_dict())


# Aliases: distinct tensors that share memory, as after `b.weight.data = a.weight.data.t()`. A move separates them.


@dataclass(frozen=True)
class _View:
    """Where a tensor's elements lay in the memory that it shared."""

    name: str
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int

    def indices(self, span: int) -> Tensor:
        return torch.arange(span).as_strided(self.shape, self.stride, self.offset)


@dataclass(frozen=True)
class _Alias:
    """Two tensors that overlapped in a block of `span` elements."""

    first: _View
    second: _View
    span: int


_lost_aliases: weakref.WeakKeyDictionary[nn.Module, tuple[list[_Alias], dict[str, Tensor]]] = (
    weakref.WeakKeyDictionary()
)
"""For each task, the frozen aliases that `move_module` has separated, and their tensors by name."""


def check_aliases(task: nn.Module, to_host: Callable[[Sequence[Tensor]], list[Tensor]]) -> None:
    """Raise if tensors that shared memory before `move_module` no longer agree, as they still would on the CPU."""
    if task not in _lost_aliases:
        return
    aliases, tensors = _lost_aliases[task]
    values = dict(zip(tensors, to_host(list(tensors.values())), strict=True))
    for alias in aliases:
        first, second, span = alias.first, alias.second, alias.span
        # `precision` may have cast one of them.
        dtype = min(values[first.name].dtype, values[second.name].dtype, key=lambda each: each.itemsize)
        memory, expected = torch.empty(span, dtype=dtype), values[second.name].to(dtype)
        memory[second.indices(span)] = expected
        memory[first.indices(span)] = values[first.name].to(dtype)
        if not memory[second.indices(span)].nan_to_num().equal(expected.nan_to_num()):
            raise ConfigError(
                f"A tied tensor has changed, so the weights were not saved. {_alias_advice(first.name, second.name)}"
            )


def _aliases_lost_by_moving(task: nn.Module, device: torch.device) -> Iterator[_Alias]:
    """Trained aliases are refused. Separating others is harmless while neither changes: see `check_aliases`."""
    moving = {name: tensor for name, tensor in _weights(task).items() if tensor.device.type != device.type}
    for first, second in overlapping_pairs(moving):
        one, other = moving[first], moving[second]
        if one.requires_grad or other.requires_grad or one.dtype != other.dtype:
            raise ConfigError(_alias_advice(first, second))
        start, width = one.data_ptr(), one.element_size()
        yield _Alias(
            _View(first, one.shape, one.stride(), 0),
            _View(second, other.shape, other.stride(), (other.data_ptr() - start) // width),
            (max(_end_address(one), _end_address(other)) - start) // width,
        )


def _alias_advice(first: str, second: str) -> str:
    return (
        f"{first} and {second} were built in the same memory, but on the device a change of one does not reach the "
        "other. To tie them, use one tensor in both places: b.weight = a.weight, or a.weight.t() inside the step. If "
        "they need no tie, make one a .clone()."
    )


def overlapping_pairs(tensors: dict[str, Tensor]) -> Iterator[tuple[str, str]]:
    """The names of tensors that have an element in common. Disjoint slices of one flat buffer have none."""
    by_device: dict[torch.device, list[str]] = defaultdict(list)
    for name, tensor in tensors.items():
        is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested
        if is_plain and (tensor.is_cpu or tensor.is_cuda) and tensor.numel():
            by_device[tensor.device].append(name)
    for names in by_device.values():
        names.sort(key=lambda name: tensors[name].data_ptr())
        for index, first in enumerate(names):
            end = _end_address(tensors[first])
            for second in itertools.islice(names, index + 1, None):
                if tensors[second].data_ptr() >= end:
                    break
                if _share_an_element(tensors[first], tensors[second]):
                    yield first, second


def _end_address(tensor: Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.element_size()


def _share_an_element(first: Tensor, second: Tensor) -> bool:
    """`second` begins within the address range of `first`, but they may interleave, as two columns of a matrix do."""
    if first.element_size() != second.element_size():
        return True
    start, width = first.data_ptr(), first.element_size()
    taken = torch.zeros((max(_end_address(first), _end_address(second)) - start) // width, dtype=torch.bool)
    taken.as_strided(first.shape, first.stride()).fill_(True)
    return bool(taken.as_strided(second.shape, second.stride(), (second.data_ptr() - start) // width).any())


# Channels last, which changes a tensor's strides but not its shape or values.


def module_to_channels_last(task: nn.Module) -> None:
    """Convert the 4-D and 5-D weights in place. Aliases are left alone, as converting would separate them."""
    weights = _weights(task)
    aliased = set(itertools.chain.from_iterable(overlapping_pairs(weights)))
    for name, weight in weights.items():
        if name not in aliased and supports_channels_last(weight):
            weight.data = to_channels_last(weight.data)


def supports_channels_last(tensor: Tensor) -> bool:
    return not nn.parameter.is_lazy(tensor) and is_dense(tensor) and tensor.dim() in _CHANNELS_LAST_BY_NDIM


def to_channels_last(tensor: Tensor) -> Tensor:
    """A 4-D or 5-D tensor in that memory format, and any other as it is."""
    if not supports_channels_last(tensor):
        return tensor
    return tensor.to(memory_format=_CHANNELS_LAST_BY_NDIM[tensor.dim()])


def keep_state_in_param_format(optimizer: Optimizer) -> None:
    """Give the optimizer's state the memory format of its parameters, now and after each `load_state_dict`.

    A fused kernel walks through a parameter and its state in memory order. If their strides differ, the CUDA kernel
    raises, and the CPU kernel silently pairs the wrong elements.
    """
    if not any(map(supports_channels_last, params_of(optimizer))):
        return
    _restride_state(optimizer)
    with contextlib.suppress(AttributeError):  # A wrapper that never called `Optimizer.__init__` takes no hooks.
        optimizer.register_load_state_dict_post_hook(_restride_state)


def _restride_state(optimizer: Optimizer) -> None:
    for param, state in optimizer.state.items():
        if not (isinstance(param, Tensor) and supports_channels_last(param)):
            continue
        for name, value in state.items():
            has_param_shape = isinstance(value, Tensor) and is_dense(value) and value.shape == param.shape
            if has_param_shape and value.stride() != param.stride():
                state[name] = torch.empty_like(param, dtype=value.dtype, device=value.device).copy_(value)


def explain_view_errors(step: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Wrap `step` so that a `.view()` that fails on a channels-last tensor raises an error that names the setting."""

    def wrapped(batch: Any) -> Any:
        try:
            return step(batch)
        except RuntimeError as error:
            if not any(text in str(error) for text in _VIEW_ERRORS):
                raise
            raise ConfigError(
                "The step calls .view() on a tensor that is not contiguous, which under channels_last=true images "
                "and convolutions' outputs are not. Use .reshape() or .flatten() there, or set channels_last=false."
            ) from error

    return wrapped
