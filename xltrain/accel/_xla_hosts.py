"""Keeps XLA's hosts on one program: all must run the same shapes, so none can idle."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from xltrain._batches import map_tensors, shapes_of
from xltrain._peers import Peers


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
    peers: Peers, batches: list[Any], sizes: list[int | None], same_shapes: bool, local_devices: int | None
) -> Turns:
    """Join the hosts' batches if they fit together; else exchange them, for all hosts to run each in turn.

    `local_devices` is None where the hosts have no common mesh to join batches on. All hosts reach
    the same choice, because it depends only on shapes that they have found to be the same.
    """
    if same_shapes and local_devices is not None and all(_can_join(batch, local_devices) for batch in batches):
        joined = [size and size * peers.world_size for size in sizes]
        return Turns(batches, joined, [peers.rank] * len(batches), joined=True)
    hands = peers.gather(list(zip(batches, sizes, strict=True)))
    turns = [(*hand[at], host) for at in range(max(map(len, hands))) for host, hand in enumerate(hands) if hand[at:]]
    return Turns([turn[0] for turn in turns], [turn[1] for turn in turns], [turn[2] for turn in turns], joined=False)
