"""Each process has the whole model and batches of its own. Their gradients are summed once a step."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from xltrain._utils import serialization
from xltrain._utils.peers import Peers
from xltrain.accel import Accelerator, Scalar
from xltrain.errors import ConfigError
from xltrain.parallel._base import Parallel
from xltrain.parallel._exchange import Exchange
from xltrain.parallel._gradients import Batches, Forward, Gradients, LossScaling
from xltrain.parallel._peers import GlooPeers


class Replicated(Parallel):
    """Data parallelism, in which a process may have fewer batches than the others, or none."""

    def __init__(self, task: nn.Module, accel: Accelerator, peers: Peers) -> None:
        super().__init__(task, accel, peers)
        self._group: Any = None
        identities = [each for each in peers.gather(accel.identity) if each is not None]
        if len(set(identities)) < len(identities):
            raise ConfigError(
                "Several processes were given the same GPU, but each needs its own. Start fewer, or check "
                "CUDA_VISIBLE_DEVICES."
            )

    def gradients(self, forward: Forward, only_own: bool, scaling: LossScaling | None) -> Gradients:
        assert isinstance(self._peers, GlooPeers)
        if any(getattr(module, "sparse", None) is True for module in self._task.modules()):
            raise ConfigError(
                "The task has an embedding with sparse=True, which works on one process only. Use sparse=False."
            )
        if self._group is None:
            self._group = self._peers.another_group(self._accel.gradient_backend)
        return _SummedGradients(forward, only_own, scaling, self._accel, self._peers, self._group)

    def agreed_buffers(self, stand_ins: Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
        """Those of the process that has trained on the most batches."""
        own = {name: (stand_ins or {}).get(name, buffer) for name, buffer in self.weights.buffers().items()}
        if not own:
            return {}
        counts = self._peers.gather(self.batches_trained)
        busiest = counts.index(max(counts))
        if self._peers.rank != busiest:
            return self._peers.broadcast({}, busiest)
        self._peers.broadcast(serialization.pack(own, self._accel.to_host), busiest)
        return {}

    def own_buffers(self) -> dict[str, Tensor]:
        return self.weights.buffers()


class _SummedGradients(Gradients):
    """Gradients of all processes' batches."""

    def __init__(
        self,
        forward: Forward,
        only_own: bool,
        scaling: LossScaling | None,
        accel: Accelerator,
        peers: GlooPeers,
        group: Any,
    ) -> None:
        super().__init__(forward, only_own, scaling)
        self._accel = accel
        self._peers = peers
        self._group = group
        self._exchange: Exchange | None = None

    def compute(self, batches: Batches, params: list[Tensor]) -> tuple[Scalar, Scalar]:
        params = [param for param in params if param.requires_grad]
        if not params:
            return 0, 0.0
        with self._peers.explaining():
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

    def _exchange_for(self, params: list[Tensor]) -> Exchange:
        # A callback may freeze or thaw parameters.
        if self._exchange is None or not self._exchange.serves(params):
            self.close()
            self._exchange = Exchange(params, self._peers, self._group)
        return self._exchange

    def close(self) -> None:
        exchange, self._exchange = self._exchange, None
        if exchange is not None:
            exchange.close()
