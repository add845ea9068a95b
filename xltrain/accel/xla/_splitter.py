"""Splits tensors over XLA's devices."""

from __future__ import annotations

import math

from torch import Tensor

from xltrain.accel.xla._runtime import Runtime


class XlaSplitter:
    """See `Splitter`. Neighbouring devices hold one model between them."""

    def __init__(self, runtime: Runtime, shards: int) -> None:
        self._runtime = runtime
        self._shards = shards
        self._mesh = runtime.mesh_of_copies(shards)

    def is_split(self, tensor: Tensor) -> bool:
        return not tensor.is_cpu and self._runtime.is_split(tensor)

    def split(self, tensor: Tensor) -> None:
        # XLA pads uneven parts, and its compiler aborts the process on some uses of those.
        even = [axis for axis, size in enumerate(tensor.shape) if size and size % self._shards == 0]
        if self._shards == 1 or not even or self.is_split(tensor):
            return
        self._runtime.spread(tensor, self._mesh, even[0])

    def send(self, tensor: Tensor) -> Tensor:
        sent = self._runtime.send_whole(tensor)
        self.split(sent)
        return sent

    def own_parts(self, tensor: Tensor) -> list[tuple[tuple[int, ...], Tensor]]:
        return self._runtime.first_copies(tensor)

    def bytes_on_a_device(self, tensor: Tensor) -> int:
        return math.prod(tensor.shape) * tensor.element_size() // (self._shards if self.is_split(tensor) else 1)
