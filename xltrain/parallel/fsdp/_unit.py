"""The weights that are gathered together, as FSDP2 sees them. It uses torch's private names.

FSDP2 is applied to a `Unit`, and not to the task's own modules, which keep their classes. It sees one input and one
output of a call: a token. So it reacts alike on all processes, whatever a block takes and returns, and also on a
process that does not run the block at all.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from xltrain.errors import ConfigError

Slot = tuple[dict[str, Any], str]
"""A module's table of parameters, and a name in it."""

_CALLS_COMPARED = 3
"""A change through `.data` leaves no mark, so in a unit's first calls the weights themselves are compared."""


class Unit(nn.Module):
    """`slots` has the places of each weight by its name, several if it is tied. Between calls they hold the shares."""

    def __init__(self, slots: dict[str, list[Slot]], mesh: DeviceMesh, inner: Sequence[Unit] | None) -> None:
        super().__init__()
        self.names = list(slots)
        self.whole: list[Tensor] = []
        """The gathered weights. They have memory only from a call's start to its end, and in its backward pass."""
        self.wanted: set[int] = set()
        """The weights that need a gradient in the next backward pass, be it zeros, because another process has one."""
        self.is_lent = False
        self._slots = list(slots.values())
        self._is_root = inner is not None
        self._calls = 0
        originals = [table[name] for (table, name), *_ in self._slots]
        for at, original in enumerate(originals):
            self.register_parameter(str(at), nn.Parameter(original.detach().contiguous(), original.requires_grad))
        self.inner = nn.ModuleList(inner)
        unit: Any = fully_shard(self, mesh=mesh, reshard_after_forward=not self._is_root)
        # Gradients are summed, to be divided by their total weight. Each unit has settings of its own for that.
        if originals:
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
        self.shares: list[Any] = list(self.parameters(recurse=False))
        for share, original in zip(self.shares, originals, strict=True):
            vars(share).update({key: value for key, value in vars(original).items() if key not in vars(share)})
        self.fill_slots(self.shares)

    def forward(self, token: Tensor, work: Callable[[], None] | None) -> Tensor:
        """Do the `work` with the weights gathered. A backward pass from the result sums their gradients."""
        self.whole = list(self.parameters(recurse=False))
        token = _Entry.apply(token, self, *self.whole)
        if work is not None:
            marks = self._marks()
            self.lend()
            try:
                work()
            finally:
                if not self._is_root:
                    self.take_back()
            self._check_unchanged(marks)
        token = token.clone()
        if token.requires_grad:
            token.register_hook(lambda grad: self.lend())
        return token

    def lend(self) -> None:
        """Let the task's modules see the gathered weights."""
        if not self.is_lent:
            self.fill_slots(self.whole)
            self.is_lent = True

    def take_back(self) -> None:
        if self.is_lent:
            self.fill_slots(self.shares)
            self.is_lent = False

    def fill_slots(self, weights: Sequence[Tensor | None]) -> None:
        for slots, weight in zip(self._slots, weights, strict=True):
            for table, name in slots:
                table[name] = weight

    def _marks(self) -> list[tuple[int, int, bool]]:
        return [(weight._version, weight.data_ptr(), weight.requires_grad) for weight in self.whole]

    def _check_unchanged(self, marks: list[tuple[int, int, bool]]) -> None:
        self._calls += 1
        for at, (before, now) in enumerate(zip(marks, self._marks(), strict=True)):
            if before != now or (self._calls <= _CALLS_COMPARED and not self._is_as_gathered(at)):
                raise ConfigError(
                    f"The step changes the parameter {self.names[at]}, but under parallel=fsdp it sees a copy, and "
                    "the change would be lost. Make the change in a callback's on_update, or make that a buffer."
                )

    @torch.no_grad()
    def _is_as_gathered(self, at: int) -> bool:
        own = self.shares[at].to_local()
        start = first_row(self.shares[at])
        return torch.equal(self.whole[at][start : start + len(own)].nan_to_num(), own.nan_to_num())


def first_row(share: Any) -> int:
    """Where this process's rows of a split tensor begin. They are dealt as by `torch.chunk`."""
    mesh, rows = share.device_mesh, share.shape[0]
    return min(rows, -(-rows // mesh.shape[-1]) * mesh.get_coordinate()[-1])


class _Entry(torch.autograd.Function):
    """The first node of a call, and so the last of its backward pass."""

    @staticmethod
    def forward(ctx: Any, token: Tensor, unit: Unit, *weights: Tensor) -> Tensor:
        ctx.unit = unit
        return token.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        unit = ctx.unit
        wanted, unit.wanted = unit.wanted, set()
        unit.take_back()
        return grad, None, *(torch.zeros_like(each) if at in wanted else None for at, each in enumerate(unit.whole))
