"""How the processes of a run share one model. For xltrain's own use."""

from __future__ import annotations

from torch import nn

from xltrain._peers import Peers
from xltrain.accel import Accelerator
from xltrain.parallel._base import Parallel
from xltrain.parallel._gradients import Batches, Forward, Gradients, LossScaling
from xltrain.parallel._launch import Launch
from xltrain.parallel._replicated import Replicated
from xltrain.parallel._spmd import Spmd

__all__ = ["Batches", "Forward", "Gradients", "Launch", "LossScaling", "Parallel", "choose"]


def choose(task: nn.Module, accel: Accelerator, peers: Peers) -> Parallel:
    """The way in which `peers` share `task` on this kind of device."""
    if accel.one_program:
        return Spmd(task, accel, peers)
    if peers.world_size > 1:
        return Replicated(task, accel, peers)
    return Parallel(task, accel, peers)
