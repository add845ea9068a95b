"""A thin layer over the started torch_xla: the device mesh, transfers to and from the host, and sharding.

The other files of this package reach torch_xla through `XlaRuntime`, so none of them has to import it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from xltrain._compat.xla import XlaBindings

Axes = tuple[str | tuple[str, ...] | None, ...]
"""For each dimension of a tensor, the axes of a mesh over which it is sharded."""


class XlaRuntime:
    """All devices of all hosts, as a mesh with one axis, `data`. `xla` is the torch_xla module, in SPMD mode."""

    def __init__(self, xla: ModuleType) -> None:
        self.xla = xla
        self.bindings = XlaBindings()
        self.device: torch.device = xla.device()
        self.device_type: str = xla.runtime.device_type()
        self.device_count: int = xla.runtime.global_runtime_device_count()
        self.hosts: int = xla.runtime.process_count()
        self.metrics: ModuleType = xla.debug.metrics
        self.generator = _XlaGenerator(xla.core.xla_model)
        self._spmd = xla.distributed.spmd
        self._xla_model = xla.core.xla_model
        self._mesh = self._spmd.Mesh(list(range(self.device_count)), (self.device_count,), ("data",))
        self._device_names = [str(self.device)]
        self._batch_specs: dict[tuple[int, bool], Any] = {}
        self._shard_arguments: dict[str, tuple[object, Axes]] = {}
        """For each sharding annotation that `shard` has produced, the mesh and axes that reproduce it."""

    def sync(self) -> None:
        """Compile and launch all that has been traced. This advances the RNG state."""
        self.xla.sync()

    def optimization_barrier(self, tensors: list[Tensor]) -> None:
        """Keep the compiler from moving or merging operations across the point where all `tensors` are computed."""
        self._xla_model.optimization_barrier_(tensors)

    def send(self, tensors: list[Tensor], shardings: list[object | None]) -> list[Tensor]:
        """Copy host tensors to the devices in one transfer. Each has a `batch_sharding`, or None to be replicated."""
        if not tensors:
            return []
        return self.bindings.to_device(tensors, self._device_names * len(tensors), shardings)

    def send_replicated(self, tensor: Tensor) -> Tensor:
        """Copy a host tensor to every device. `to` would turn a scalar into a constant of the graph; this doesn't."""
        return self.send([tensor], [None])[0]

    def fetch(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Copy device tensors to the host. The replicated ones come in one transfer."""
        tensors = [each.detach() if each.requires_grad else each for each in tensors]
        by_shards = list(map(self._has_all_shards, tensors))
        others = [tensor for tensor, is_by_shards in zip(tensors, by_shards, strict=True) if not is_by_shards]
        fetched = iter(self.bindings.to_host(others) if others else ())
        return [
            self._fetch_by_shards(tensor) if is_by_shards else next(fetched)
            for tensor, is_by_shards in zip(tensors, by_shards, strict=True)
        ]

    def _has_all_shards(self, tensor: Tensor) -> bool:
        """Whether the tensor is sharded over this host's devices alone, and has been computed."""
        if self.hosts > 1 or not tensor.dim() or not self.is_sharded(tensor):
            return False
        return not self.bindings.are_pending([tensor])[0]

    def _fetch_by_shards(self, tensor: Tensor) -> Tensor:
        """Assemble the tensor on the host. XLA would compile an all-gather for each such transfer."""
        full = torch.empty(tensor.shape, dtype=tensor.dtype)
        for offset, shard in self.local_shards(tensor):
            index = tuple(slice(start, start + size) for start, size in zip(offset, shard.shape, strict=True))
            full[index] = shard
        return full

    def batch_sharding(self, tensor: Tensor, joined: bool) -> object:
        """The sharding of a host tensor along its first dimension; if `joined`, as this host's part of a global one."""
        key = tensor.dim(), joined
        if key not in self._batch_specs:
            axes = ("data",) + (None,) * (tensor.dim() - 1)
            self._batch_specs[key] = self._spmd.ShardingSpec(self._mesh, axes, minibatch=joined)
        return self._batch_specs[key].xla_spec(tensor)

    def mark_replicated(self, tensor: Tensor) -> Tensor:
        """Annotate a device tensor as replicated, as a step would, unless it has a sharding already."""
        # Without that, the first step is a different graph, which costs a compile and can round differently.
        if not self.bindings.sharding_of(tensor):
            self._spmd.mark_sharding(tensor, self._mesh, (None,) * tensor.dim())
        return tensor

    def fsdp_mesh(self, shards: int, tensor: int) -> object:
        """A mesh with the axes `copy`, for replicas of the model, `shard`, and between nearest neighbours `tensor`."""
        shape = self.device_count // shards // tensor, shards, tensor
        return self._spmd.Mesh(list(range(self.device_count)), shape, ("copy", "shard", "tensor"))

    def shard(self, tensor: Tensor, mesh: object, axes: Axes) -> None:
        """Shard a device tensor over an `fsdp_mesh`."""
        self._spmd.mark_sharding(tensor, mesh, axes)
        self._shard_arguments[self.bindings.sharding_of(tensor)] = mesh, axes

    def axes_of(self, tensor: Tensor) -> Axes:
        """As `shard` was given them; empty for a tensor with another sharding, or none."""
        return self._shard_arguments.get(self.bindings.sharding_of(tensor), (None, ()))[1]

    def constrain(self, activation: Tensor, mesh: object, axes: Axes) -> Tensor:
        """Tell the compiler how to shard an activation and its gradient."""
        constrained: Tensor = self._spmd.mark_sharding_with_gradients(activation, mesh, axes)
        return constrained

    def shard_like(self, tensor: Tensor, other: Tensor) -> Tensor:
        """Shard a device tensor as `shard` has sharded the `other`, or else mark it as replicated."""
        arguments = self._shard_arguments.get(self.bindings.sharding_of(other))
        if arguments is not None:
            self.shard(tensor, *arguments)
        return self.mark_replicated(tensor)

    def is_sharded(self, tensor: Tensor) -> bool:
        return "devices=" in self.bindings.sharding_of(tensor)

    def local_shards(self, tensor: Tensor) -> list[tuple[tuple[int, ...], Tensor]]:
        """This host's shards of the tensor's first replica, as pairs of offset and host tensor."""
        self._xla_model.wait_device_ops()
        return [
            (tuple(each.start for each in shard.indices), _unpadded(shard))
            for shard in self._spmd.XLAShardedTensor(tensor.detach()).local_shards
            if shard.replica_id == 0
        ]


def _unpadded(shard: Any) -> Tensor:
    """As `shard.unpadded_data`, which indexes in a way that torch warns of."""
    values: Tensor = shard.data
    return values[tuple(slice(each.stop - each.start) for each in shard.indices)]


class XlaSplitter:
    """The `Splitter` behind `parallel=fsdp`. Each `shards * tensor` adjacent devices hold one replica of the model."""

    def __init__(self, runtime: XlaRuntime, shards: int, tensor: int) -> None:
        self._runtime = runtime
        self._sizes: dict[object, int] = {"shard": shards, "tensor": tensor}
        self._mesh = runtime.fsdp_mesh(shards, tensor)

    def is_split(self, tensor: Tensor) -> bool:
        return not tensor.is_cpu and self._runtime.is_sharded(tensor)

    def split(self, tensor: Tensor, tensor_dim: int | None = None) -> None:
        axes: list[str | None] = [None] * tensor.dim()
        if tensor_dim is not None and self._divides(tensor.shape[tensor_dim], "tensor"):
            axes[tensor_dim] = "tensor"
        free_dims = [dim for dim, size in enumerate(tensor.shape) if not axes[dim] and self._divides(size, "shard")]
        if free_dims:
            axes[free_dims[0]] = "shard"
        if any(axes) and not self.is_split(tensor):
            self._runtime.shard(tensor, self._mesh, tuple(axes))

    def send(self, tensor: Tensor, tensor_dim: int | None = None) -> Tensor:
        sent = self._runtime.send_replicated(tensor)
        self.split(sent, tensor_dim)
        return sent

    def tensor_dim(self, tensor: Tensor) -> int | None:
        axes = self._runtime.axes_of(tensor)
        return axes.index("tensor") if "tensor" in axes else None

    def constrain(self, activation: Tensor, splits_features: bool) -> Tensor:
        if activation.dim() < 2 or activation.is_cpu:
            return activation
        groups = self._runtime.device_count // self._sizes["tensor"]
        rows = ("copy", "shard") if groups > 1 and len(activation) % groups == 0 else None
        features = "tensor" if splits_features and self._divides(activation.shape[-1], "tensor") else None
        return self._runtime.constrain(activation, self._mesh, (rows, *[None] * (activation.dim() - 2), features))

    def own_parts(self, tensor: Tensor) -> list[tuple[tuple[int, ...], Tensor]]:
        return self._runtime.local_shards(tensor)

    def bytes_on_a_device(self, tensor: Tensor) -> int:
        devices = math.prod(self._sizes.get(axis, 1) for axis in self._runtime.axes_of(tensor))
        return math.prod(tensor.shape) * tensor.element_size() // devices

    def _divides(self, size: int, axis: str) -> bool:
        """XLA pads uneven shards, and its compiler aborts the process on some uses of those."""
        return self._sizes[axis] > 1 and size > 0 and size % self._sizes[axis] == 0


class _XlaGenerator:
    """The `Generator` interface for XLA's RNG, whose whole state is one integer."""

    def __init__(self, xla_model: ModuleType) -> None:
        self._xla_model = xla_model

    def manual_seed(self, seed: int) -> None:
        self._xla_model.set_rng_state(seed)

    def get_state(self) -> int:
        return self._xla_model.get_rng_state()

    def set_state(self, state: int) -> None:
        self._xla_model.set_rng_state(state)
