"""The started XLA runtime. This file uses torch_xla's private names."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_CACHE_VARIABLE = "XLA_PERSISTENT_CACHE_PATH"


def is_started(xla: Any) -> bool:
    """Whether the torch_xla module `xla` has claimed its devices."""
    return xla._XLAC._xla_runtime_is_initialized()


def is_bound_to_one_device(xla: Any) -> bool:
    """Whether a device was handed out before SPMD mode was on. Turning it on after that crashes the process."""
    if not xla._XLAC._xla_get_spmd_config_is_locked():
        return False
    return xla._XLAC._xla_real_devices([str(xla.device())]) != ["SPMD:0"]


class XlaGenerator:
    """XLA's generator, whose whole state is a seed."""

    def __init__(self, xla_model: Any) -> None:
        self._xla_model = xla_model

    def manual_seed(self, seed: int) -> None:
        self._xla_model.set_rng_state(seed)

    def get_state(self) -> int:
        return self._xla_model.get_rng_state()

    def set_state(self, state: int) -> None:
        self._xla_model.set_rng_state(state)


class Runtime:
    """All devices of all hosts, as a mesh with one axis. `xla` is the torch_xla module, in SPMD mode."""

    def __init__(self, xla: Any) -> None:
        self.xla = xla
        self._spmd = xla.distributed.spmd
        self._bindings = xla._XLAC
        self._xla_model = xla.core.xla_model
        self.device = xla.device()
        self.device_type: str = xla.runtime.device_type()
        self.device_count: int = xla.runtime.global_runtime_device_count()
        self.hosts: int = xla.runtime.process_count()
        self.metrics = xla.debug.metrics
        self.generator = XlaGenerator(xla.core.xla_model)
        self.mesh = self._spmd.Mesh(list(range(self.device_count)), (self.device_count,), ("data",))
        self.adam_operator: Callable[..., None] | None = getattr(self._bindings, "_xla_adam_optimizer_step_", None)
        self._layouts: dict[str, tuple[Any, int]] = {}
        self._device_names = [str(self.device)]
        self._splits: dict[tuple[int, bool], Any] = {}

    def sync(self) -> None:
        """Run all that has been traced. It moves the generator on."""
        self.xla.sync()

    def matmul_precision(self) -> str:
        """XLA's name for the precision of fp32 products: `default`, `high` or `highest`."""
        return self._bindings._xla_get_mat_mul_precision()

    def set_matmul_precision(self, name: str) -> None:
        """Set that precision. The public function does the same, but always logs a warning."""
        self._bindings._xla_set_mat_mul_precision(name)

    def is_cache_open(self) -> bool:
        """Whether the cache of compiled graphs is in use, so that it is too late to give it a folder."""
        return self._bindings._xla_computation_cache_is_initialized()

    def open_cache(self, folder: Path | None) -> None:
        """Keep compiled graphs in `folder`, or in memory alone. Child processes do not inherit the choice."""
        before = os.environ.get(_CACHE_VARIABLE)
        os.environ[_CACHE_VARIABLE] = str(folder or "")
        self.xla.runtime.get_num_cached_compilation_graph()  # The first use of the cache reads the variable.
        if before is None:
            del os.environ[_CACHE_VARIABLE]
        else:
            os.environ[_CACHE_VARIABLE] = before

    def send(self, tensors: list[Tensor], splits: list[Any]) -> list[Tensor]:
        """Host tensors on the devices, in one transfer. Each has a `split`, or None to be whole on every device."""
        if not tensors:
            return []
        return self._bindings._xla_tensors_from_aten(tensors, self._device_names * len(tensors), splits)

    def send_whole(self, tensor: Tensor) -> Tensor:
        """A host tensor on every device. Unlike with `to`, a lone number is data, and no constant of the graph."""
        return self.send([tensor], [None])[0]

    def split(self, tensor: Tensor, joined: bool) -> Any:
        """The split of a host tensor along its first axis; if `joined`, as this host's part of the whole."""
        key = tensor.dim(), joined
        if key not in self._splits:
            axes = ("data",) + (None,) * (tensor.dim() - 1)
            self._splits[key] = self._spmd.ShardingSpec(self.mesh, axes, minibatch=joined)
        return self._splits[key].xla_spec(tensor)

    def settle(self, tensor: Tensor) -> Tensor:
        """Mark a device tensor as replicated, unless it has a layout already, as it would after a step."""
        # Without the mark, the first step is a graph of its own, which costs a compile and can round differently.
        if not self._bindings._get_xla_sharding_spec(tensor):
            self._spmd.mark_sharding(tensor, self.mesh, (None,) * tensor.dim())
        return tensor

    def mesh_of_copies(self, shards: int) -> Any:
        """The devices in rows of so many, each of which holds one copy of a model."""
        return self._spmd.Mesh(list(range(self.device_count)), (self.device_count // shards, shards), ("copy", "shard"))

    def spread(self, tensor: Tensor, mesh: Any, axis: int) -> None:
        """Spread a device tensor's `axis` over each row of a `mesh_of_copies`."""
        self._spmd.mark_sharding(tensor, mesh, tuple("shard" if at == axis else None for at in range(tensor.dim())))
        self._layouts[self._bindings._get_xla_sharding_spec(tensor)] = mesh, axis

    def split_like(self, tensor: Tensor, other: Tensor) -> Tensor:
        """Spread a device tensor as `spread` has the `other`, or else `settle` it."""
        layout = self._layouts.get(self._bindings._get_xla_sharding_spec(other))
        if layout is not None:
            self.spread(tensor, *layout)
        return self.settle(tensor)

    def is_split(self, tensor: Tensor) -> bool:
        return "devices=" in self._bindings._get_xla_sharding_spec(tensor)

    def first_copies(self, tensor: Tensor) -> list[tuple[tuple[int, ...], Tensor]]:
        """This host's parts of a split tensor, each with its first index, less those that an earlier device has too."""
        self._xla_model.wait_device_ops()
        parts = []
        for shard in self._spmd.XLAShardedTensor(tensor.detach()).local_shards:
            if shard.replica_id == 0:
                parts.append((tuple(each.start for each in shard.indices), shard.unpadded_data))
        return parts

    def barrier(self, tensors: list[Tensor]) -> None:
        """Keep the compiler from moving or merging work across the point where all of `tensors` are there."""
        self._xla_model.optimization_barrier_(tensors)

    def computed(self, tensor: Tensor) -> Tensor:
        """A copy of a device tensor that is computed now. The rest of the step's graph stays as it is."""
        copy = tensor.detach().clone()
        self._bindings._xla_sync_multi([copy], devices=[], wait=True, sync_xla_data=False)
        return copy

    def fetch(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Device tensors on the host. Those that are whole on each device come in one transfer."""
        tensors = [each.detach() if each.requires_grad else each for each in tensors]
        from_parts = list(map(self._has_all_parts, tensors))
        others = [tensor for tensor, is_split in zip(tensors, from_parts, strict=True) if not is_split]
        fetched = iter(self._bindings._xla_get_cpu_tensors(others) if others else ())
        return [
            self._joined(tensor) if is_split else next(fetched)
            for tensor, is_split in zip(tensors, from_parts, strict=True)
        ]

    def _has_all_parts(self, tensor: Tensor) -> bool:
        """Whether the tensor is split over this host's devices, and has been computed."""
        if self.hosts > 1 or not tensor.dim() or not self.is_split(tensor):
            return False
        return not self._bindings._check_tensor_need_materialization([tensor])[0]

    def _joined(self, tensor: Tensor) -> Tensor:
        """XLA would compile a program to gather the parts, each time anew."""
        whole = torch.empty(tensor.shape, dtype=tensor.dtype)
        for start, part in self.first_copies(tensor):
            whole[tuple(slice(at, at + size) for at, size in zip(start, part.shape, strict=True))] = part
        return whole
