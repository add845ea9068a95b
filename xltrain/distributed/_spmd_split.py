"""`parallel=fsdp` where all processes run one program: its compiler gathers the weights, and splits their gradients."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from xltrain._utils.shards import ShardedTensor, TensorShard
from xltrain.accel import Accelerator, OptimizerStep, Splitter
from xltrain.distributed._blocks import find_blocks
from xltrain.distributed._split_weights import SplitWeights, describe_split
from xltrain.distributed._spmd import Spmd
from xltrain.distributed.comm import Communicator
from xltrain.settings import Fsdp


class _DeviceWeights(SplitWeights):
    """Each is one tensor to the program, whichever devices hold it."""

    def __init__(self, task: nn.Module, accel: Accelerator, splitter: Splitter) -> None:
        super().__init__(task, accel)
        self._splitter = splitter

    def is_split(self, tensor: object) -> bool:
        return isinstance(tensor, Tensor) and self._splitter.is_split(tensor)

    def share(self, saved: ShardedTensor, like: Tensor) -> Tensor:
        return self._splitter.send(saved.read_full())

    def parts(self) -> Iterator[tuple[str, Any]]:
        self._accel.flush()
        for name, value in super().parts():
            if self.is_split(value):
                yield from ((name, part) for _, part in self._splitter.own_parts(value))
            else:
                yield name, value

    def snapshot(self, tensors: Sequence[Tensor]) -> list[Any]:
        self._accel.flush()  # Only a tensor that has been computed has parts.
        split = [self.is_split(tensor) for tensor in tensors]
        others = iter(super().snapshot([each for each, is_split in zip(tensors, split, strict=True) if not is_split]))
        return [self._pieces(each) if is_split else next(others) for each, is_split in zip(tensors, split, strict=True)]

    def _pieces(self, tensor: Tensor) -> ShardedTensor:
        parts = [TensorShard.of(offset, values) for offset, values in self._splitter.own_parts(tensor)]
        return ShardedTensor(tensor.shape, tensor.dtype, parts)

    def _put(self, weight: Tensor, value: Any) -> None:
        is_split = self.is_split(weight)
        super()._put(weight, value)
        if is_split:
            self._splitter.split(weight)


class SplitSpmd(Spmd):
    is_sharded = True

    def __init__(self, task: nn.Module, accel: Accelerator, comm: Communicator, fsdp: Fsdp) -> None:
        super().__init__(task, accel, comm)
        find_blocks(task, fsdp.blocks)  # The compiler needs none, but a config must be right on every device.
        self._shards = fsdp.shards_among(self.devices)
        self._splitter = accel.splitter(self._shards)
        self.weights = _DeviceWeights(task, accel, self._splitter)

    def to_device(self) -> None:
        super().to_device()
        for param in self._task.parameters():
            self._splitter.split(param)

    def describe(self) -> str:
        params = list(self._task.parameters())
        held = sum(map(self._splitter.bytes_on_a_device, params))
        whole = sum(param.numel() * param.element_size() for param in params)
        return describe_split(self._shards, self.devices, None, held, whole)

    def stepper(self, optimizer: Optimizer, must_hold: bool, fuse: bool) -> OptimizerStep:
        step, splitter = super().stepper(optimizer, must_hold, fuse), self._splitter
        done: set[tuple[Tensor, str]] = set()

        def split_new_state() -> None:
            """An optimizer's `zeros_like` comes out whole on every device."""
            for param, state in optimizer.state.items():
                for key, value in state.items() if isinstance(param, Tensor) else ():
                    if (param, key) not in done and isinstance(value, Tensor):
                        done.add((param, key))
                        if value.shape == param.shape and splitter.is_split(param):
                            splitter.split(value)

        def step_and_split(hold: Tensor | None) -> None:
            step(hold)
            split_new_state()

        split_new_state()
        return step_and_split
