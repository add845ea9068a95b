"""Remembers what a block's first run finds, so that its second run finds the same. It uses torch's private names.

Containers and objects get their earlier contents back for a while, and so stay the objects that they are.
"""

from __future__ import annotations

import contextlib
import enum
import operator
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from xltrain._utils.batches import ATOMS, is_external
from xltrain._utils.contents import Contents, holders_of, read, write
from xltrain.errors import ConfigError

_DEEPEST = 8


def _is_cache(value: object) -> bool:
    return any(kind.__module__ == "transformers.cache_utils" for kind in type(value).__mro__)


def _exchanged(value: Any, others: dict[int, Tensor]) -> Any:
    if not isinstance(value, tuple):
        return others.get(id(value), value)
    items = [_exchanged(item, others) for item in value]
    if all(map(operator.is_, items, value)):
        return value
    return getattr(type(value), "_make", type(value))(items)


class Beginning:
    """A block and its `arguments` as they are before its first run."""

    def __init__(self, name: str, block: nn.Module, arguments: tuple[Any, ...]) -> None:
        self.tensors: list[Tensor] = []
        """Those among the arguments. After `note_changes`, each has the value that it had before the run."""
        self._name = name
        self._arguments = arguments
        self._held: list[tuple[Any, Contents]] = []
        self._visit(arguments, set(), depth=0, watch=True)
        self._originals = list(self.tensors)
        self._versions = [tensor._version for tensor in self.tensors]
        self._need_gradients = [tensor.requires_grad for tensor in self.tensors]
        self._copies = [tensor.detach().clone() for tensor in self.tensors]
        self._changed: list[int] = []
        modules = list(block.modules())
        self._held += [(vars(module), _without_graphs(read(vars(module)))) for module in modules]
        self._buffers = [(module._buffers, _cloned(read(module._buffers))) for module in modules if module._buffers]
        self._flags: list[tuple[dict[str, Any], str, bool]] = [
            (module._parameters, key, param.requires_grad)
            for module in modules
            for key, param in module._parameters.items()
            if param is not None
        ]

    def note_changes(self) -> None:
        """After the first run: keep the copies of the tensors that it has changed in place, and of no others."""
        copies, self._copies = self._copies, []
        self._changed = [at for at, tensor in enumerate(self._originals) if tensor._version != self._versions[at]]
        changed = [self._originals[at] for at in self._changed]
        if len({id(_base_of(tensor)) for tensor in changed}) < len(changed):
            raise ConfigError(
                f"{self._name} changes an argument in place that shares its memory with another, which recompute=true "
                "cannot repeat. Write x = x + y in place of x += y, or use recompute=false."
            )
        for at in self._changed:
            self.tensors[at] = copies[at]

    @contextlib.contextmanager
    def again(self, tensors: list[Tensor]) -> Iterator[Any]:
        """Yields the arguments as they were, with `tensors` for `self.tensors`. What happens meanwhile is undone."""
        others = self._stand_ins(tensors)
        with contextlib.ExitStack() as stack:
            earlier = [(holder, (keys, [_exchanged(each, others) for each in of])) for holder, (keys, of) in self._held]
            earlier += [(table, _cloned(contents)) for table, contents in self._buffers]
            for holder, contents in earlier:
                stack.callback(write, holder, read(holder))
                write(holder, contents)
            for table, key, was_trained in self._flags:
                if table[key].requires_grad != was_trained:
                    stack.callback(table[key].requires_grad_, not was_trained)
                    table[key].requires_grad_(was_trained)
            yield _exchanged(self._arguments, others)

    def _stand_ins(self, tensors: list[Tensor]) -> dict[int, Tensor]:
        others = {}
        for at, (original, tensor) in enumerate(zip(self._originals, tensors, strict=True)):
            if at in self._changed:
                tensor = tensor.detach().requires_grad_(self._need_gradients[at]).clone()
            elif original._version != self._versions[at]:
                raise ConfigError(
                    f"An argument of {self._name}, of shape {list(original.shape)}, is changed in place after that "
                    "block has run, but recompute=true needs it for the second run. Write x = x + block(x) in place "
                    "of x += block(x), or use recompute=false."
                )
            others[id(original)] = tensor
        return others

    def _visit(self, value: Any, seen: set[int], depth: int, watch: bool) -> None:
        if isinstance(value, (*ATOMS, enum.Enum)) or id(value) in seen or depth > _DEEPEST:
            return
        seen.add(id(value))
        if isinstance(value, Tensor):
            if watch and not value.is_inference():
                self.tensors.append(value)
            return
        if callable(value) or is_external(value):
            return
        # A Hugging Face cache has the tensors of all earlier blocks, and a block only adds its own.
        watch = watch and not _is_cache(value)
        parts: list[Any] = []
        if isinstance(value, tuple):
            parts += value
        else:
            for holder in holders_of(value):
                contents = read(holder)
                self._held.append((holder, contents))
                parts += contents[1]
        for part in parts:
            self._visit(part, seen, depth + 1, watch)


def _base_of(tensor: Tensor) -> Tensor:
    if tensor._base is None:
        return tensor
    return tensor._base


def _without_graphs(attributes: Contents) -> Contents:
    """A result that a module keeps from the step before would keep that step's graph alive, and so all earlier ones."""
    names, values = attributes
    for at, value in enumerate(values):
        if type(value) is Tensor and value.grad_fn is not None:
            values[at] = value.detach().requires_grad_()
    return names, values


def _cloned(buffers: Contents) -> Contents:
    """The second run must not move BatchNorm's statistics again."""
    names, values = buffers
    return names, [None if value is None else value.clone() for value in values]
