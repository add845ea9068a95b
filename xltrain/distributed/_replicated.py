"""Each process has the whole model and batches of its own. Their gradients are summed once a step."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from xltrain._utils import serialization
from xltrain.accel import Accelerator, Scalar
from xltrain.distributed._base import Strategy
from xltrain.distributed._exchange import GradientAllReduce
from xltrain.distributed._gloo import GlooCommunicator
from xltrain.distributed._gradients import Batches, Forward, GradientAccumulator, LossScaler
from xltrain.distributed.comm import Communicator
from xltrain.errors import ConfigError


class Replicated(Strategy):
    """Data parallelism, in which a process may have fewer batches than the others, or none."""

    def __init__(self, task: nn.Module, accel: Accelerator, comm: Communicator) -> None:
        super().__init__(task, accel, comm)
        self._group: Any = None
        identities = [each for each in comm.all_gather(accel.identity) if each is not None]
        if len(set(identities)) < len(identities):
            raise ConfigError(
                "Several processes were given the same GPU, but each needs its own. Start fewer, or check "
                "CUDA_VISIBLE_DEVICES."
            )

    def gradient_accumulator(self, forward: Forward, only_own: bool, scaling: LossScaler | None) -> GradientAccumulator:
        assert isinstance(self._comm, GlooCommunicator)
        if any(getattr(module, "sparse", None) is True for module in self._task.modules()):
            raise ConfigError(
                "The task has an embedding with sparse=True, which works on one process only. Use sparse=False."
            )
        if self._group is None:
            self._group = self._comm.new_group(self._accel.gradient_backend)
        return _SummedGradients(forward, only_own, scaling, self._accel, self._comm, self._group)

    def synced_buffers(self, stand_ins: Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
        """Those of the process that has trained on the most batches."""
        own = {name: (stand_ins or {}).get(name, buffer) for name, buffer in self.weights.buffers().items()}
        if not own:
            return {}
        counts = self._comm.all_gather(self.batches_trained)
        busiest = counts.index(max(counts))
        if self._comm.rank != busiest:
            return self._comm.broadcast({}, busiest)
        self._comm.broadcast(serialization.pack(own, self._accel.to_host), busiest)
        return {}

    def local_buffers(self) -> dict[str, Tensor]:
        return self.weights.buffers()


class _SummedGradients(GradientAccumulator):
    """Gradients of all processes' batches."""

    def __init__(
        self,
        forward: Forward,
        only_own: bool,
        scaling: LossScaler | None,
        accel: Accelerator,
        comm: GlooCommunicator,
        group: Any,
    ) -> None:
        super().__init__(forward, only_own, scaling)
        self._accel = accel
        self._comm = comm
        self._group = group
        self._exchange: GradientAllReduce | None = None

    def compute(self, batches: Batches, params: list[Tensor]) -> tuple[Scalar, Scalar]:
        params = [param for param in params if param.requires_grad]
        if not params:
            return 0, 0.0
        with self._comm.translate_errors():
            exchange = self._exchange_for(params)
            total: Scalar = 0.0
            if not batches:
                self._weighted(None, 0)  # The loss scaling agrees on its unit there.
            for number, (batch, size) in enumerate(batches, start=1):
                loss, value, weight = self._forward(batch, size)
                objective, weight = self._weighted(loss, weight)
                if objective is None:
                    continue
                # A loss that is not finite spoils the total weight, which is how every process learns of it.
                total = total + weight + 0 * value
                if number == len(batches):
                    exchange.begin()
                if objective.requires_grad:
                    self._masked_backward(objective, weight, params)
            total = self._accel.keep(exchange.finish(total))
        return total, total

    def _exchange_for(self, params: list[Tensor]) -> GradientAllReduce:
        # A callback may freeze or thaw parameters.
        if self._exchange is None or not self._exchange.serves(params):
            self.close()
            self._exchange = GradientAllReduce(params, self._comm, self._group)
        return self._exchange

    def close(self) -> None:
        exchange, self._exchange = self._exchange, None
        if exchange is not None:
            exchange.close()
