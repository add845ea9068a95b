"""All processes run one program, as XLA's hosts do: all must run the same shapes, so none can idle."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import nn

from xltrain._utils.batches import map_tensors, shapes_of
from xltrain.accel import Accelerator
from xltrain.distributed._base import Strategy
from xltrain.distributed._gradients import Batches
from xltrain.distributed.comm import Communicator


@dataclass(frozen=True)
class Turns:
    """The batches that this host runs, in order. `joined` ones are its parts of batches that span the hosts."""

    batches: list[Any]
    sizes: list[int | None]
    owners: list[int]
    joined: bool


def _can_join(batch: Any, local_devices: int) -> bool:
    """Whether all of the batch's tensors are within reach, and divide among the devices."""
    reached: list[Any] = []
    map_tensors(reached.append, batch)
    shapes = shapes_of(batch)
    return 0 < len(shapes) == len(reached) and all(
        shape and shape[0] and not shape[0] % local_devices for shape in shapes
    )


def share(
    comm: Communicator, batches: list[Any], sizes: list[int | None], same_shapes: bool, local_devices: int | None
) -> Turns:
    """Join the hosts' batches if they fit together; else exchange them, for all hosts to run each in turn.

    `local_devices` is None where the hosts have no common mesh to join batches on. All hosts reach
    the same choice, because it depends only on shapes that they have found to be the same.
    """
    if same_shapes and local_devices is not None and all(_can_join(batch, local_devices) for batch in batches):
        # A size that is in doubt keeps its class, and so stays in doubt.
        joined = [size and type(size)(size * comm.world_size) for size in sizes]
        return Turns(batches, joined, [comm.rank] * len(batches), joined=True)
    hands = comm.all_gather(list(zip(batches, sizes, strict=True)))
    turns = [(*hand[at], host) for at in range(max(map(len, hands))) for host, hand in enumerate(hands) if hand[at:]]
    return Turns([turn[0] for turn in turns], [turn[1] for turn in turns], [turn[2] for turn in turns], joined=False)


class Spmd(Strategy):
    """The device splits each batch and sums the gradients itself, so every process sees the figures of all."""

    def __init__(self, task: nn.Module, accel: Accelerator, comm: Communicator) -> None:
        super().__init__(task, accel, comm)
        self.step_comm = Communicator()
        self.devices = accel.hosts * accel.local_devices
        self._owners: list[int] = []

    def batches_to_device(self, batches: list[Any], sizes: list[int | None], same_shapes: bool) -> Batches:
        if self._comm.world_size == 1:
            return super().batches_to_device(batches, sizes, same_shapes)
        local_devices = None
        if self._accel.hosts > 1:
            local_devices = self._accel.local_devices
        turns = share(self._comm, batches, sizes, same_shapes, local_devices)
        self._owners = turns.owners
        return list(zip(self._accel.send(turns.batches, turns.joined), turns.sizes, strict=True))

    def local_outputs(self, outputs: list[Any]) -> list[Any]:
        if self._comm.world_size == 1:
            return outputs
        return [output for output, owner in zip(outputs, self._owners, strict=True) if owner == self._comm.rank]
