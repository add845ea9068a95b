"""The weights that are gathered together, as FSDP2 sees them. It uses torch's private names.

FSDP2 is applied to a `Unit`, and not to the task's own modules, which keep their classes. It sees one input and one
output of a call: a token. So it reacts alike on all processes, whatever a block takes and returns, and also on a
process that does not run the block at all.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard

from xltrain.distributed.fsdp._former import Slot, reinstate, retire
from xltrain.distributed.fsdp._groups import Groups
from xltrain.distributed.fsdp._split_tensors import own_rows
from xltrain.errors import ConfigError


class Unit(nn.Module):
    """`slots` has the places of each weight by its name, several if it is tied. Between calls they hold the shares."""

    def __init__(self, slots: dict[str, list[Slot]], groups: Groups, inner: Sequence[Unit] | None) -> None:
        super().__init__()
        self.names = list(slots)
        self.whole: list[Tensor] = []
        """The gathered weights. They have memory only from a call's start to its end, and in its backward pass."""
        self.wanted: set[int] = set()
        """The weights that need a gradient in the next backward pass, be it zeros, because another process has one."""
        self.is_lent = False
        self._slots = list(slots.values())
        self._is_root = inner is not None
        originals = [table[name] for (table, name), *_ in self._slots]
        for at, original in enumerate(originals):
            self.register_parameter(str(at), nn.Parameter(original.detach().contiguous(), original.requires_grad))
        self.inner = nn.ModuleList(inner)
        unit: Any = fully_shard(self, mesh=groups.mesh, reshard_after_forward=not self._is_root)
        # Gradients are summed, to be divided by their total weight. Each unit has settings of its own for that.
        if originals:
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
        self.shares: list[Any] = list(self.parameters(recurse=False))
        for share, original in zip(self.shares, originals, strict=True):
            vars(share).update({key: value for key, value in vars(original).items() if key not in vars(share)})
        self.fill_slots(self.shares)
        self._originals = list(map(weakref.ref, originals))
        for original, slots_of_one in zip(originals, self._slots, strict=True):
            retire(original, slots_of_one[0])
        self._records: list[Any] = []
        """FSDP2's own record of each share."""
        if originals:
            records = {id(each.sharded_param): each for each in unit._get_fsdp_state()._fsdp_param_group.fsdp_params}
            self._records = [records[id(share)] for share in self.shares]

    def forward(self, token: Tensor, work: Callable[[], None] | None, compare: bool) -> Tensor:
        """Do the `work` with the weights gathered. A backward pass from the result sums their gradients.

        To `compare` the weights with the shares afterwards is slow, but shows a change through `.data` too.
        """
        self.whole = list(self.parameters(recurse=False))
        token = self._enter(token)
        if work is not None:
            marks = self._marks()
            self.check_slots()
            self.lend()
            try:
                work()
                self.check_slots()
            finally:
                if not self._is_root:
                    self.take_back()
            self._check_unchanged(marks, compare)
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

    def check_slots(self) -> None:
        """Refuse a parameter that has taken a weight's place, as `lend` and `take_back` would overwrite it."""
        expected = self.whole if self.is_lent else self.shares
        for name, slots, weight in zip(self.names, self._slots, expected, strict=True):
            for table, key in slots:
                if table.get(key) is not weight:
                    raise not_split(name)

    def follow_assignments(self) -> None:
        """FSDP2 gathers from the memory that a share had at first, which `share.data = ...` leaves behind."""
        for share, record in zip(self.shares, self._records, strict=True):
            rows, source = share._local_tensor, record._sharded_param_data
            if rows.numel() and rows.data_ptr() != source.data_ptr():
                record._sharded_param_data = rows.detach().view(-1)
                if rows.numel() < source.numel():
                    record._sharded_param_data = nn.functional.pad(rows.view(-1), (0, source.numel() - rows.numel()))
                record.reset_sharded_param = lambda: None  # In the first call, it would move the share once more.

    def made_whole(self) -> dict[int, nn.Parameter]:
        """By the id of each share, a parameter on the CPU: the one from before the split, if anything refers to it."""
        params = {}
        for share, reference in zip(self.shares, self._originals, strict=True):
            values, original = share.detach().full_tensor().cpu(), reference()
            if original is None:
                params[id(share)] = nn.Parameter(values, share.requires_grad)
            else:
                params[id(share)] = reinstate(original, values, share.requires_grad)
        self._originals.clear()  # torch cannot move a parameter to XLA that has a weak reference.
        return params

    def _enter(self, token: Tensor) -> Tensor:
        """The entry leads to the frozen weights too, as a step may freeze them for one call.

        A gradient is summed at the earliest entry that leads to its weight, which must be the same on all processes.
        """
        frozen = [weight for weight in self.whole if torch.is_grad_enabled() and not weight.requires_grad]
        for weight in frozen:
            weight.requires_grad_(True)
        token = _Entry.apply(token, self, *self.whole)
        for weight in frozen:
            weight.requires_grad_(False)
        return token

    def _marks(self) -> list[tuple[int, int, bool]]:
        return [(weight._version, weight.data_ptr(), weight.requires_grad) for weight in self.whole]

    def _check_unchanged(self, marks: list[tuple[int, int, bool]], compare: bool) -> None:
        for at, (before, now) in enumerate(zip(marks, self._marks(), strict=True)):
            if before != now or (compare and not self._is_as_gathered(at)):
                raise changed_in_the_step(self.names[at])

    @torch.no_grad()
    def _is_as_gathered(self, at: int) -> bool:
        share = self.shares[at]
        gathered = self.whole[at][own_rows(len(share), share.device_mesh)]
        return torch.equal(gathered.nan_to_num(), share.to_local().nan_to_num())


def changed_in_the_step(name: str) -> ConfigError:
    return ConfigError(
        f"The step changes the parameter {name}, but under parallel=fsdp it sees a copy or a part, and the change "
        "would be lost. Make the change in a callback's on_update, or make that a buffer."
    )


def not_split(name: str) -> ConfigError:
    return ConfigError(
        f"The parameter {name} has been added, replaced or removed since parallel=fsdp split the task. Change its "
        "values with copy_() instead; or, between runs, call xltrain.Fsdp.gather(task), and the next run splits anew."
    )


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
