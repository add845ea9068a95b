"""What tells one kind of step from another: its batches' layout, shapes and Python values."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from xltrain._utils.batches import ATOMS, is_dense
from xltrain._utils.tree import branches


class Shapes:
    """Two steps with equal `layout` and `values` differ in nothing but what is inside their `tensors`."""

    __slots__ = ("layout", "obstacle", "tensors", "values")

    def __init__(self, batches: list[Any]) -> None:
        self.tensors: list[Tensor] = []
        self.layout: list[Any] = []
        self.values: list[Any] = []
        self.obstacle = ""
        self._add(batches)

    def _add(self, node: Any) -> None:
        kind = type(node)
        if kind is Tensor and is_dense(node):
            self.tensors.append(node)
            self.layout += node.shape, node.dtype
        elif kind is list or kind is tuple:
            self.layout.append(len(node))
            for child in node:
                self._add(child)
        elif isinstance(node, ATOMS):
            self.values.append(node)
            self.layout.append(kind)
        else:
            self._add_other(node)

    def _add_other(self, node: Any) -> None:
        children = None if hasattr(node, "batch_sizes") else branches(node)  # A PackedSequence steers the host.
        if children is None:
            self.obstacle = f"has a {type(node).__name__} in its batch"
            return
        self.layout += type(node), *children
        for child in children.values():
            self._add(child)
