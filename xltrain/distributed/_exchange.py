"""Sums gradients over the processes, in as few messages as their size allows.

This is what torch's DDP does, except that the step's weight and the list of parameters that were used travel in the
same message as the gradients. DDP needs a second message for that list, and a search of the graph to make it.
"""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from xltrain.accel import Scalar
from xltrain.distributed.comm import Communicator
from xltrain.errors import ConfigError

_BUCKET_BYTES = 25 << 20


@dataclass
class _Bucket:
    """Parameters of one type, whose gradients make one message."""

    dtype: torch.dtype
    device: torch.device
    params: list[Tensor] = field(default_factory=list)
    views: list[Tensor] = field(default_factory=list)
    numel: int = 0
    awaited: set[int] = field(default_factory=set)
    """The parameters that the last backward pass of the step has not reached yet."""
    message: Tensor = field(init=False)

    def has_room_for(self, param: Tensor) -> bool:
        alike = (param.dtype, param.device) == (self.dtype, self.device)
        return alike and self.numel * param.element_size() < _BUCKET_BYTES

    def allocate(self, extra: int) -> None:
        self.message = torch.zeros(self.numel + extra, dtype=self.dtype, device=self.device)
        offset = 0
        for param in self.params:
            # Optimizers' fused kernels need a gradient to be laid out as its parameter is.
            strides = torch.empty_like(param, device="meta").stride()
            self.views.append(self.message.as_strided(param.shape, strides, offset))
            offset += param.numel()


def _buckets(params: list[Tensor]) -> list[_Bucket]:
    """In the order in which a backward pass is likely to fill them. The last is precise enough to carry counts."""
    buckets: list[_Bucket] = []
    for param in reversed(params):
        bucket = next((each for each in buckets if each.has_room_for(param)), None)
        if bucket is None:
            bucket = _Bucket(param.dtype, param.device)
            buckets.append(bucket)
        bucket.params.append(param)
        bucket.numel += param.numel()
    if buckets[-1].dtype not in (torch.float32, torch.float64):
        buckets.append(_Bucket(torch.float32, params[0].device))
    return buckets


class GradientAllReduce:
    """Call `begin` before a step's last backward pass, if it has one, and `finish` after it."""

    def __init__(self, params: list[Tensor], comm: Communicator, group: Any) -> None:
        _check_alike(params, comm)
        self._params = params
        self._group = group
        self._buckets = _buckets(params)
        *early, last = self._buckets
        for bucket in early:
            bucket.allocate(0)
        last.allocate(1 + len(params))
        self._weight, self._users = last.message[last.numel], last.message[last.numel + 1 :]
        self._places = {id(param): at for at, param in enumerate(params)}
        self._take_rank_zeros_values()
        self._sent: list[Any] = []
        self._unused: list[Tensor] = []
        self._begun = False
        self._hooks = [
            param.register_post_accumulate_grad_hook(functools.partial(self._on_gradient, at))
            for at, bucket in enumerate(early)
            for param in bucket.params
        ]

    def serves(self, params: list[Tensor]) -> bool:
        return len(params) == len(self._params) and all(map(operator.is_, params, self._params))

    def begin(self) -> None:
        """From now on, send each full bucket at once, while the backward pass goes on."""
        self._begun = True
        for bucket in self._buckets[:-1]:
            bucket.awaited = set(map(id, bucket.params))

    def finish(self, weight: Scalar) -> Tensor:
        """Give each parameter the sum of its gradients, or None if no process used it. Returns the summed `weight`."""
        self._begun = False
        for bucket in self._buckets[len(self._sent) : -1]:
            self._pack(bucket)
            self._send(bucket)
        last = self._buckets[-1]
        self._pack(last)
        self._weight.fill_(weight)
        self._users.fill_(1)
        unused, self._unused = self._unused, []
        for param in unused:
            self._users[self._places[id(param)]] = 0
        self._send(last)
        sent, self._sent = self._sent, []
        for work in sent:
            work.wait()
        # Reading the counts makes the host wait for a GPU, so only a process that is in doubt does.
        if unused:
            users = self._users.tolist()
            for param in unused:
                if not users[self._places[id(param)]]:
                    param.grad = None
        return self._weight

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    @torch.no_grad()
    def _take_rank_zeros_values(self) -> None:
        """A callback may have set these parameters, and differently on each process."""
        for bucket in self._buckets:
            for param, view in zip(bucket.params, bucket.views, strict=True):
                view.copy_(param)
            dist.broadcast(bucket.message, src=0, group=self._group)
            for param, view in zip(bucket.params, bucket.views, strict=True):
                param.copy_(view)

    def _on_gradient(self, bucket_number: int, param: Tensor) -> None:
        if not self._begun:
            return
        if bucket_number < len(self._sent):
            raise ConfigError(
                "A parameter got a second gradient in one backward pass, after its first had gone to the other "
                "processes. Reentrant checkpointing of shared weights does that: pass use_reentrant=False."
            )
        self._buckets[bucket_number].awaited.discard(id(param))
        # All processes must send their buckets in the same order.
        for bucket in self._buckets[len(self._sent) : -1]:
            if bucket.awaited:
                break
            self._pack(bucket)
            self._send(bucket)

    def _pack(self, bucket: _Bucket) -> None:
        for param, view in zip(bucket.params, bucket.views, strict=True):
            grad = param.grad
            if grad is None:
                view.zero_()
                self._unused.append(param)
            else:
                view.copy_(grad)
            param.grad = view

    def _send(self, bucket: _Bucket) -> None:
        message = bucket.message
        if message.is_complex():
            message = torch.view_as_real(message)
        self._sent.append(self._group.allreduce([message]))


def _check_alike(params: list[Tensor], comm: Communicator) -> None:
    layouts = comm.all_gather([(tuple(param.shape), param.dtype) for param in params])
    for rank, layout in enumerate(layouts):
        if layout != layouts[0]:
            raise ConfigError(
                f"Rank 0 trains {len(layouts[0])} parameters and rank {rank} trains {len(layout)}, and their shapes or "
                "types differ. Build, freeze and thaw the model in the same way on every process."
            )
