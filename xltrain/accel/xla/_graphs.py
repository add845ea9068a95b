"""Takes a traced graph out of torch_xla, and runs it again. This file uses private names of torch and torch_xla.

torch_xla's bridge to `torch.compile` makes the same calls.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_READ_COUNTERS = ("aten::_local_scalar_dense", "MarkStep")


def next_seed(seed: int) -> int:
    """Where a sync moves XLA's generator."""
    return (1012031 + seed * 7012063) % 2**64


class Graphs:
    """`xla` is the torch_xla module."""

    def __init__(self, xla: Any) -> None:
        bindings = self._bindings = xla._XLAC
        self._metrics = xla.debug.metrics
        self._device = str(xla.device())
        self.seed_id: int = bindings._get_seed_info_id()
        self.id_of = bindings._xla_get_tensor_id
        self.are_pending = bindings._check_tensor_need_materialization
        self.layouts = bindings._get_xla_sharding_specs
        self.handles = bindings._get_tensors_handle
        self.run = bindings._run_cached_graph
        self._wait = xla.core.xla_model.wait_device_ops

    def tensors_made(self) -> int:
        """A count that goes up whenever anything is traced."""
        return self._metrics.counter_value("CreateXlaTensor") or 0

    def host_reads(self) -> int:
        """A count that goes up whenever the host waits for the device."""
        transfers = self._metrics.metric_data("TransferFromDeviceTime")
        counts = [self._metrics.counter_value(name) or 0 for name in _READ_COUNTERS]
        return sum(counts) + (transfers[0] if transfers else 0)

    def pending_anywhere(self) -> int:
        """How many living tensors are yet to be computed."""
        return sum(self._bindings._check_device_tensor_need_materialization(self._device))

    def inputs_of(self, outputs: Sequence[Tensor]) -> tuple[list[int], list[Tensor]]:
        """The data that the graph of `outputs` starts from, each with the id of the tensor that it came from."""
        self._wait()  # Data that is still being computed would crash the process.
        return self._bindings._get_tensors_xla_device_data_node(outputs)

    def compile(self, outputs: Sequence[Tensor], donated: Sequence[Tensor]) -> bytes:
        """The key under which `run` finds the graph of `outputs`. It writes them over the `donated` inputs."""
        bindings = self._bindings
        for tensor in donated:
            bindings._set_buffer_donation(tensor, True)
        was_donating = bindings._xla_get_enable_alias_with_buffer_donor_config()
        bindings._xla_set_enable_alias_with_buffer_donor_config(True)
        try:
            bindings._get_graph_hash(outputs)  # This marks the outputs with their layouts, which changes the key.
            key = bindings._get_graph_hash(outputs)
            bindings._xla_warm_up_cache(outputs, [])
        finally:
            bindings._xla_set_enable_alias_with_buffer_donor_config(was_donating)
        return key

    def keep(self, inputs: Sequence[Tensor]) -> None:
        """Take back the donation of the inputs of a graph that will not run, or the next graph would consume them."""
        for tensor in inputs:
            self._bindings._set_buffer_donation(tensor, False)

    def seed(self) -> Tensor:
        """The input from which a graph draws its random numbers."""
        return self._bindings._get_base_seed_as_tensor(self._device)


def put(tensors: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    """Give each tensor a computed value, as an operator in place would: views of it follow."""
    unwrap, replace = torch._from_functional_tensor, torch._functionalize_replace
    commit, sync = torch._functionalize_commit_update, torch._functionalize_sync
    for tensor, value in zip(tensors, values, strict=True):
        replace(tensor, unwrap(value))
        commit(tensor)
        sync(tensor)


def storage_of(tensor: Tensor) -> int:
    """The same for a tensor and its views."""
    return tensor.untyped_storage()._cdata
