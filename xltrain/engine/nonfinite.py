"""Stops a run at a NaN or infinite value, says where that came from, and saves the step's batches.

On the CPU a step is checked at once, before its update, when its weights and gradients can still be looked at. On a
device it is checked by the next log, when only its losses and the host's batches are left.
"""

from __future__ import annotations

import contextlib
import math
import shutil
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from xltrain._utils.batches import ATOMS, bytes_in, columns, is_dense, is_external
from xltrain._utils.console import first_few
from xltrain._utils.object_graph import attributes
from xltrain._utils.tree import branches
from xltrain.accel import Scalar
from xltrain.engine.context import RunContext
from xltrain.engine.metrics import MAX_PENDING, to_numbers
from xltrain.errors import NonFiniteError
from xltrain.storage.files import atomic_write
from xltrain.storage.run_folder import RunFolder

NO_NORM = -math.inf
"""The gradient norm of a step whose total weight turns out to be 0 on the device. It is neither logged nor an error."""

MAX_KEPT_BYTES = 256 << 20
_MAX_KEPT_SCARCE = 256
"""Counts each 64 KiB on a device; and of workers' tensors, each one's file descriptor and each `_shared_unit`."""
_MAX_DEPTH = 8

_BATCH, _MASK, _WEIGHT, _LOSS, _GRADIENT = range(5)
"""The order in which tensors are blamed. A field of the batch whose only fault is -inf may be an additive mask."""

StepValues = list[tuple[str, Scalar, Scalar | None]]


class _Finding(NamedTuple):
    """A tensor that is not finite. The least of these is the first."""

    kind: int
    position: int
    name: str


class NonFiniteGuard:
    """Stops the run at a NaN or infinite loss or gradient, or under `nonfinite=skip` counts the step.

    All ranks see the same loss check and gradient norm, so they stop together, and can compare what they find.
    """

    def __init__(self, context: RunContext) -> None:
        self.skipping = context.settings.nonfinite == "skip"
        self.skipped = 0
        self.batches: list[Any] = []
        """The present step's micro-batches, as they came from the loader. `TrainStep` sets them."""
        self._context = context
        self._scaled = context.settings.precision == "fp16"
        self._accel = context.accel
        self._last_skipped = 0
        self._pending: list[tuple[int, str, Scalar, Scalar, StepValues]] = []
        self._shared_unit = _shared_unit()
        self._kept = _KeptBatches(self._shared_unit)
        self._gradient: _Finding | None = None
        self._allowed: set[str] = set()

    def check_update(self, step: int, phase: str, loss: Scalar, norm: Scalar, values: StepValues) -> None:
        """Check one phase's update, now or later. `values` are its metrics, among which are this rank's losses."""
        if isinstance(loss, Tensor) or isinstance(norm, Tensor):
            self._pending.append((step, phase, loss, norm, values.copy()))
            if not self.skipping:
                self._kept.add(step, self.batches)
            if len(self._pending) >= MAX_PENDING:
                self.check_pending()
        elif not math.isfinite(loss + norm) and (what := self._fault(loss, norm)):
            self._stop_or_count(step, phase, what, values, self.batches, is_late=False)

    def check_pending(self) -> None:
        """Check the updates whose results were still on the device."""
        if not self._pending:
            return
        pending, kept, self._pending, self._kept = self._pending, self._kept, [], _KeptBatches(self._shared_unit)
        numbers = iter(to_numbers(self._accel, [value for entry in pending for value in entry[2:4]]))
        for step, phase, _, _, values in pending:
            if what := self._fault(next(numbers), next(numbers)):
                self._stop_or_count(step, phase, what, values, kept.of(step), is_late=True)

    def inspect_gradients(self) -> None:
        """Find the first gradient that is not finite. Call it when the host cancels an update, before they are gone."""
        if self.skipping:
            return
        self._gradient = None
        for index, (name, param) in enumerate(self._context.task.named_parameters()):
            if param.grad is not None and not _is_finite(*self._context.strategy.local_grads([param.grad])):
                self._gradient = _Finding(_GRADIENT, index, f"the gradient of {name}")
                return

    def allow_infinities(self, name: str, value: Any) -> None:
        """Have `check_weights` pass this entry of the task if it is infinite from the start, as a mask may be."""
        if not isinstance(value, Tensor) or torch.nn.parameter.is_lazy(value):
            return
        if not value.is_cpu:
            (value,) = self._accel.to_host([value])
        if not _is_finite(value.detach()) and not value.isnan().any():
            self._allowed.add(name)

    def check_weights(self, step: int, weights: Mapping[str, Any]) -> None:
        """Raise if weights that are about to be saved are not finite."""
        for name, value in weights.items():
            if name not in self._allowed and not _is_finite(value):
                raise NonFiniteError(
                    f"After step {step}, {name} holds NaN or infinite values on rank {self._context.run.rank}, so the "
                    "weights were not saved. Lower the learning rate, or check the data."
                )

    def _fault(self, loss: float, norm: float) -> str:
        if not math.isfinite(loss):
            return "the loss"
        return "" if self._scaled or math.isfinite(norm) or norm == NO_NORM else "a gradient"

    def _stop_or_count(
        self, step: int, phase: str, what: str, values: StepValues, batches: list[Any] | None, is_late: bool
    ) -> None:
        fault = f"At step {step}, {what}{phase and f' of phase {phase}'} is NaN or infinite."
        if self.skipping:
            self.skipped += step != self._last_skipped
            self._last_skipped = step
            self._context.console.warn(
                f"{fault} Such steps are skipped, and counted in train/skipped_steps.", cause="skipped"
            )
            return
        plain = None if batches is None else [_plain(batch) for batch in batches]
        findings = [*_in_batches(plain or []), *self._in_losses(phase, values)]
        if not is_late:
            findings += self._in_weights()
            findings += [self._gradient] if self._gradient and what == "a gradient" else []
        by_rank = self._context.comm.all_gather((findings, plain is not None, self._save(step, plain)))
        found, were_kept, files = zip(*by_rank, strict=True)
        ranks, origin = _origin(found, what, is_late, all(were_kept))
        in_batch = any(each.kind == _BATCH for findings in found for each in findings)
        if not all(were_kept):
            caveat = (
                "The device was checked some steps later, and not all of that step's batches were still in memory to "
                "be searched and saved: resume with log_every_n_steps=1."
            )
        elif is_late and not in_batch:
            caveat = "The device was checked after the update, so only accel=cpu can name a weight or a parameter."
        else:
            caveat = ""
        remedy = "Mend the data" if in_batch else "Lower the learning rate, set gradient_clip_val, or check the data"
        parts = fault, origin, caveat, files[ranks[0]], "No such weights were saved.", remedy
        error = NonFiniteError(f'{" ".join(filter(None, parts))}; nonfinite="skip" leaves such steps out.')
        error.in_batch = in_batch
        raise error

    def _in_losses(self, phase: str, values: StepValues) -> list[_Finding]:
        loss_name = f"train/{phase}/loss" if phase else "train/loss"
        pairs = [part for name, value, weight in values if name == loss_name for part in (value, weight)]
        numbers = to_numbers(self._accel, pairs)
        if any(weight and not math.isfinite(loss) for loss, weight in zip(numbers[::2], numbers[1::2], strict=True)):
            return [_Finding(_LOSS, 0, "the loss")]
        return []

    def _in_weights(self) -> list[_Finding]:
        """Parameters come first, since the step's own forward pass has spoilt BatchNorm's statistics."""
        task = self._context.task
        buffers = dict(task.named_buffers())
        weights = [item for item in self._context.strategy.weights.local_items() if item[0] not in buffers]
        for index, (name, value) in enumerate([*weights, *buffers.items()]):
            if _is_finite(value):
                continue
            # A buffer outside the `state_dict` was not looked at when the run began, and is often a mask.
            may_be_infinite = name in self._allowed or (name in buffers and name not in task.state_dict())
            if not may_be_infinite or value.isnan().any():
                return [_Finding(_WEIGHT, index, f"the {'buffer' if name in buffers else 'weight'} {name}")]
        return []

    def _save(self, step: int, batches: list[Any] | None) -> str:
        """Write this rank's batches, and return a sentence on that. It must not raise, as the other ranks wait."""
        run = self._context.run
        if batches is None:
            return ""
        if run.run_dir is None:
            return "With a run_dir, the step's batches would have been saved."
        path = RunFolder(run.run_dir).nonfinite / f"step-{step:09}-rank{run.rank}.pt"
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(path) as file:
                torch.save(batches, file)
        except (OSError, RuntimeError) as error:
            return f"The step's batches could not be saved ({error})."
        others = " (the other ranks' are beside it)" if run.world_size > 1 else ""
        return f"The step's batches are in {path} for torch.load{others}."


class _KeptBatches:
    """The micro-batches of the latest unchecked steps, as many as fit. Those of the last one are always kept.

    They need no copy, as the readers have made one of any batch that its loader may overwrite.
    """

    def __init__(self, shared_unit: int) -> None:
        self._shared_unit = shared_unit
        self._steps: deque[tuple[int, list[Any], int, int]] = deque()
        self._bytes = self._scarce = 0

    def add(self, step: int, batches: list[Any]) -> None:
        steps = self._steps
        if steps and steps[-1][0] == step:  # Another phase.
            return
        size, scarce = _cost_of(batches, self._shared_unit)
        steps.append((step, batches, size, scarce))
        self._bytes, self._scarce = self._bytes + size, self._scarce + scarce
        while len(steps) > 1 and (self._bytes > MAX_KEPT_BYTES or self._scarce > _MAX_KEPT_SCARCE):
            _, _, size, scarce = steps.popleft()
            self._bytes, self._scarce = self._bytes - size, self._scarce - scarce

    def of(self, step: int) -> list[Any] | None:
        return next((batches for number, batches, _, _ in self._steps if number == step), None)


def _origin(found: tuple[list[_Finding], ...], what: str, is_late: bool, has_batches: bool) -> tuple[list[int], str]:
    """The ranks to blame, and a sentence on the first tensor, given each rank's findings."""
    findings, everyone = sorted(each for of_rank in found for each in of_rank), list(range(len(found)))
    lead = "The first tensor that isn't finite is" if has_batches else "That shows in"
    if not findings or findings[0].kind == _GRADIENT:
        name = what if is_late or what == "the loss" else "the gradient's norm"
        shared = ", after the all-reduce" if len(found) > 1 else ""
        return everyone, f"{lead} {findings[0].name if findings else name}, on {_ranks(everyone)}{shared}."

    def ranks_with(finding: _Finding) -> list[int]:
        return [rank for rank in everyone if any(each.name == finding.name for each in found[rank])]

    first, after_masks = findings[0], next((each for each in findings if each.kind > _MASK), None)
    text = f"{lead} {first.name}, on {_ranks(ranks_with(first))}."
    if first.kind == _MASK and after_masks is not None:
        ranks = ranks_with(after_masks)
        return ranks, f"{text} If its -inf is meant, the next is {after_masks.name}, on {_ranks(ranks)}."
    return ranks_with(first), text


def _shared_unit() -> int:
    """So many bytes, that a process keeps at most 1/32 of the free shared memory. Docker gives workers only 64 MiB."""
    try:
        return max(shutil.disk_usage("/dev/shm").free // (32 * _MAX_KEPT_SCARCE), 1)
    except OSError:
        return MAX_KEPT_BYTES


def _cost_of(parts: Iterable[Any], shared_unit: int) -> tuple[int, int]:
    """The bytes in these batches, or parts of one, and how much of `_MAX_KEPT_SCARCE` they use. It runs every step."""
    size = scarce = 0
    for part in parts:
        kind = type(part)
        if isinstance(part, Tensor):
            own, used = part.numel() * part.itemsize, 0
            if not part.is_cpu:
                used = 1 + (own >> 16)
            elif part.layout is torch.strided and part.is_shared():
                used = 1 + part.untyped_storage().nbytes() // shared_unit
        elif kind is dict or (kind in (list, tuple) and part and not isinstance(part[0], ATOMS)):
            own, used = _cost_of(part.values() if kind is dict else part, shared_unit)
        else:
            own = bytes_in(part)
            tensors = (each for each in columns(part, whole=is_external) if isinstance(each, Tensor))
            _, used = _cost_of(tensors, shared_unit)
        size, scarce = size + own, scarce + used
    return size, scarce


def _children(node: Any) -> dict[Any, Any] | None:
    children = branches(node)
    if children is None and not (isinstance(node, ATOMS) or callable(node) or is_external(node)):
        return attributes(node) or None
    return children


def _plain(node: Any, depth: int = 0) -> Any:
    """A copy on the CPU that `torch.load` opens without unpickling code: other objects become dicts or text."""
    if isinstance(node, Tensor):
        return node.detach().to("cpu", copy=True).as_subclass(Tensor) if is_dense(node) else node.detach().cpu()
    if node is None or type(node) in (bool, int, float, str, bytes):
        return node
    if isinstance(node, (np.ndarray, np.generic)):
        with contextlib.suppress(TypeError, ValueError):
            return torch.from_numpy(np.array(node))
        return _plain(node.tolist(), depth + 1) if depth < _MAX_DEPTH else repr(node)
    children = _children(node) if depth < _MAX_DEPTH else None
    if children is None:
        return repr(node)
    plain = {key if type(key) in (int, str) else repr(key): _plain(each, depth + 1) for key, each in children.items()}
    if isinstance(node, (list, tuple)):
        return (tuple if isinstance(node, tuple) else list)(plain.values())
    return plain


def _fields(node: Any, path: str) -> Iterator[tuple[str, Any]]:
    children = branches(node)
    if children is None:
        yield path, torch.tensor(node, dtype=torch.float64) if isinstance(node, float) else node
    for key, child in (children or {}).items():
        yield from _fields(child, f"{path}[{key!r}]")


def _in_batches(batches: list[Any]) -> Iterator[_Finding]:
    for number, batch in enumerate(batches):
        place = f" of micro-batch {number}" if len(batches) > 1 else ""
        for index, (path, value) in enumerate(_fields(batch, "batch")):
            if not _is_finite(value):
                is_mask = is_dense(value) and not value.is_complex() and bool((value.float() < math.inf).all())
                yield _Finding(_MASK if is_mask else _BATCH, index, path + place)


def _is_finite(value: Any) -> bool:
    if not isinstance(value, Tensor) or torch.nn.parameter.is_lazy(value):
        return True
    if not (value.is_floating_point() or value.is_complex()):
        return True
    if not is_dense(value):
        return _is_finite(value.coalesce().values() if value.is_sparse else value.values())
    if value.element_size() == 1:  # torch cannot add float8.
        value = value.float()
    # A finite sum clears a tensor at a fraction of the cost of testing each element.
    return bool(value.sum().isfinite() or value.isfinite().all())


def _ranks(ranks: Iterable[int]) -> str:
    names = list(map(str, ranks))
    return f"rank{'s' * (len(names) > 1)} {first_few(names, 8)}"
