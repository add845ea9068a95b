"""Moves a task to a device, so that all that points at its weights still does. It uses torch's private names."""

from __future__ import annotations

import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from xltrain.accel import _layout
from xltrain.errors import ConfigError


@dataclass(frozen=True)
class _View:
    """Where a tensor's elements lay in the memory that it shared."""

    name: str
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int

    def places(self, span: int) -> Tensor:
        return torch.arange(span).as_strided(self.shape, self.stride, self.offset)


_Tie = tuple[_View, _View, int]
"""Two tensors that shared memory, and how many elements they spanned."""

_broken_ties: weakref.WeakKeyDictionary[nn.Module, tuple[list[_Tie], dict[str, Tensor]]] = weakref.WeakKeyDictionary()
"""For a task, the untrained tensors that a move has given memory of their own."""


def move(task: nn.Module, device: torch.device) -> None:
    """`task.to(device)`, but tied weights stay tied, and each parameter stays the object that it was.

    `to` alone gives every user of a buffer a copy of its own. To and from XLA it does that to parameters too, so an
    optimizer that was made earlier would go on training the old ones.
    """
    ties = list(_ties(task, device))
    slots: list[tuple[dict[str, Any], str, Tensor]] = [
        (table, name, tensor)
        for module in task.modules()
        for table in (module._parameters, module._buffers)
        for name, tensor in table.items()
        if tensor is not None
    ]
    task.to(device)
    moved: dict[int, Tensor] = {}
    for table, name, old in slots:
        new = table[name]
        if id(old) not in moved:
            moved[id(old)] = new
            if isinstance(old, nn.Parameter) and new is not old and _take_over(old, new):
                moved[id(old)] = old
        table[name] = moved[id(old)]
    if ties:
        weights = dict((*task.named_parameters(), *task.named_buffers()))
        _broken_ties[task] = ties, {view.name: weights[view.name] for tie in ties for view in tie[:2]}


def check_ties(task: nn.Module, to_host: Callable[[Sequence[Tensor]], list[Tensor]]) -> None:
    """Raise if tensors that shared memory before their move no longer agree, as they would on the CPU."""
    if task not in _broken_ties:
        return
    ties, tensors = _broken_ties[task]
    values = dict(zip(tensors, to_host(list(tensors.values())), strict=True))
    for first, second, span in ties:
        # `precision` may have cast one of them.
        dtype = min(values[first.name].dtype, values[second.name].dtype, key=lambda each: each.itemsize)
        memory, expected = torch.empty(span, dtype=dtype), values[second.name].to(dtype)
        memory[second.places(span)] = expected
        memory[first.places(span)] = values[first.name].to(dtype)
        if not memory[second.places(span)].nan_to_num().equal(expected.nan_to_num()):
            raise ConfigError(
                f"A tied tensor has changed, so the weights were not saved. {_apart(first.name, second.name)}"
            )


def to_channels_last(task: nn.Module) -> None:
    """Lay out the 4-D and 5-D weights anew, in place. Those that share their memory stay, or they would come apart."""
    weights = dict((*task.named_parameters(), *task.named_buffers()))
    shared = set(itertools.chain.from_iterable(overlapping_pairs(weights)))
    for name, weight in weights.items():
        if name not in shared and _layout.has_channels(weight):
            weight.data = _layout.channels_last(weight.data)


def _take_over(old: nn.Parameter, new: Tensor) -> bool:
    """Give `old` the content of `new`. That fails if a graph, a view or a weak reference holds on to it."""
    spare = nn.Parameter(new.detach(), old.requires_grad)
    try:
        torch.utils.swap_tensors(old, spare)
    except RuntimeError:
        _register_hooks(old, new)
        return False
    old.__class__, old.__dict__, old.grad = spare.__class__, spare.__dict__, new.grad
    _register_hooks(old, old)
    return True


def _register_hooks(source: Tensor, target: Tensor) -> None:
    """Autograd knows a parameter's gradient hooks by its content, which is new. Assigning them registers them."""
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        hooks = getattr(source, name, None)
        if hooks:
            setattr(target, name, hooks)


def _ties(task: nn.Module, device: torch.device) -> Iterator[_Tie]:
    """Tensors that are tied only through their memory cannot stay tied. That is harmless while neither changes."""
    leaving = {
        name: tensor
        for name, tensor in (*task.named_parameters(), *task.named_buffers())
        if tensor.device.type != device.type
    }
    for first, second in overlapping_pairs(leaving):
        one, other = leaving[first], leaving[second]
        if one.requires_grad or other.requires_grad or one.dtype != other.dtype:
            raise ConfigError(_apart(first, second))
        start, width = one.data_ptr(), one.element_size()
        yield (
            _View(first, one.shape, one.stride(), 0),
            _View(second, other.shape, other.stride(), (other.data_ptr() - start) // width),
            (max(_end_address(one), _end_address(other)) - start) // width,
        )


def _apart(first: str, second: str) -> str:
    return (
        f"{first} and {second} were built in the same memory, but on the device a change of one does not reach the "
        "other. To tie them, use one tensor in both places: b.weight = a.weight, or a.weight.t() inside the step. If "
        "they need no tie, make one a .clone()."
    )


def overlapping_pairs(tensors: dict[str, Tensor]) -> Iterator[tuple[str, str]]:
    """The pairs that have an element in common. Separate pieces of one flat buffer have none."""
    by_device: dict[torch.device, list[str]] = defaultdict(list)
    for name, tensor in tensors.items():
        is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested
        if is_plain and (tensor.is_cpu or tensor.is_cuda) and tensor.numel():
            by_device[tensor.device].append(name)
    for names in by_device.values():
        names.sort(key=lambda name: tensors[name].data_ptr())
        for at, first in enumerate(names):
            end = _end_address(tensors[first])
            for second in itertools.islice(names, at + 1, None):
                if tensors[second].data_ptr() >= end:
                    break
                if _overlap(tensors[first], tensors[second]):
                    yield first, second


def _end_address(tensor: Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.element_size()


def _overlap(first: Tensor, second: Tensor) -> bool:
    """Whether `second`, which begins within the span of `first`, meets it, unlike other columns of one matrix."""
    if first.element_size() != second.element_size():
        return True
    start, width = first.data_ptr(), first.element_size()
    taken = torch.zeros((max(_end_address(first), _end_address(second)) - start) // width, dtype=torch.bool)
    taken.as_strided(first.shape, first.stride()).fill_(True)
    return bool(taken.as_strided(second.shape, second.stride(), (second.data_ptr() - start) // width).any())


def move_state(optimizer: Optimizer) -> None:
    """Bring along the state that an optimizer made before its parameters were placed, as Adagrad does."""
    is_left_behind = any(
        isinstance(value, Tensor) and name != "step" and value.device != param.device
        for param, state in optimizer.state.items()
        if isinstance(param, Tensor)
        for name, value in state.items()
    )
    if is_left_behind:
        optimizer.load_state_dict(optimizer.state_dict())
