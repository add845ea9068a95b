"""Decides for each step whether it is replayed, traced in order to record or check it, or left alone."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from xltrain.accel._recorder import GroupSettings, Recording, StepInputs, StepRecorder, Trace, settings_of
from xltrain.data._window import MicroBatches
from xltrain.distributed.strategy import Batches, Strategy
from xltrain.engine.capture import _warnings
from xltrain.engine.capture._account import Account
from xltrain.engine.capture._guards import Guards
from xltrain.engine.capture._python_state import Change, PythonState
from xltrain.engine.capture._results import Results
from xltrain.engine.capture._shapes import Shapes
from xltrain.engine.logger import MetricLogger
from xltrain.engine.metrics import StepMetrics
from xltrain.errors import ConfigError
from xltrain.hooks import Run

CHECK_EVERY = 200
MOST_RECORDINGS = 32
_MOST_KINDS = 256
_MOST_DISAGREEMENTS = 4

Work = Callable[[Batches], list[Any]]
"""A step's tensor work. It leaves figures, and returns further tensors and plain values in a flat list."""


@dataclass
class _Step:
    """One step, in the form that a recorder takes."""

    inputs: StepInputs
    work: Work
    sizes: list[int | None]
    figures: StepMetrics
    record: MetricLogger
    results: Results | None = None
    """What its Python has left, if that has run."""

    def __call__(self, on_device: list[Any]) -> list[Tensor]:
        with self.record.deferring_values() as notes:
            self.results = Results(self.figures, notes, self.work(list(zip(on_device, self.sizes, strict=True))))
        return self.results.take_tensors()


@dataclass
class _Kind:
    """The steps that have the same phases and shapes."""

    trace: Trace | None = None
    """The latest, if nothing stood in its way."""
    results: Results | None = None
    recording: Recording | None = None
    unchecked: _Step | None = None
    """The latest replay, until a trace has shown that the step's Python still does the same."""
    traced_at: int = 0
    """How many steps the stage had made before the latest trace."""
    traced_in_round: int = -1
    checked_at: int = 0
    """The run's last step that is known to be right."""
    disagreements: int = 0
    was_obstructed: bool = False


class Capture:
    """The steps of one stage. `roots` are the objects and functions whose Python they run."""

    def __init__(
        self,
        recorder: StepRecorder,
        roots: Mapping[str, Any],
        optimizers: Sequence[Optimizer],
        *,
        run: Run,
        strategy: Strategy,
        record: MetricLogger,
        account: Account,
    ) -> None:
        self._recorder = recorder
        self._roots = {**roots, **{f"optimizer {at}": each for at, each in enumerate(optimizers)}}
        self._optimizers = optimizers
        self._run = run
        self._strategy = strategy
        self._record = record
        self._account = account
        self._training = bool(optimizers)
        self._kinds: dict[Hashable, _Kind] = {}
        self._new_values: dict[Hashable, int] = {}
        """For a layout, how many steps in a row have had Python values that were not seen before."""
        self._state: PythonState | None = None
        self._steps = 0
        self._round = 0
        self._expects_changes = True
        self._obstructed = 0
        """How many traced steps in a row have met an obstacle."""
        self._stopped = ""
        self._stale = ""

    def begin_round(self) -> None:
        """An epoch or an evaluation begins: each kind of step is traced once more."""
        self._round += 1
        self._expects_changes = True

    def expect_changes(self) -> None:
        """Other work than a step has run on the task."""
        self._expects_changes = True

    def check(self) -> None:
        """Raise if a step that was replayed since the last check was stale, and from then on at each call."""
        if self._stale:
            raise ConfigError(self._stale)
        for kind in self._kinds.values():
            self._check(kind)

    def give_up(self, obstacle: str) -> None:
        self.check()
        self._warn(_warnings.unrecorded(obstacle, self._training))
        self.stop(f"as the step {obstacle}")

    def stop(self, reason: str) -> None:
        self._stopped, self._kinds, self._state = reason, {}, None

    def step(self, window: MicroBatches, variant: Hashable, work: Work, figures: StepMetrics) -> list[Any]:
        """Do what `work` would on the window's batches, and give what it returns. `variant` names the work."""
        if self._stopped:
            return self._unrecorded(self._send(window), work, self._stopped)
        self._steps += 1
        batches, sizes = window.batches, window.sizes
        if not self._recorder.takes_host_batches:
            sent = self._send(window)
            batches, sizes = [batch for batch, _ in sent], [size for _, size in sent]
        shapes, state = Shapes(batches), self._present_state()
        kind = self._kind_of(variant, sizes, shapes)
        inputs = StepInputs(
            batches, shapes.tensors, state.tensors, self._optimizers, settings_of(self._optimizers), self._training
        )
        step, tensors = _Step(inputs, work, sizes, figures, self._record), None
        if kind is not None:
            reason = self._reason_to_trace(kind, inputs)
            tensors = self._trace(kind, step, reason) if reason else self._replay(kind, step)
        if kind is None or tensors is None:
            sent = self._send(window) if self._recorder.takes_host_batches else list(zip(batches, sizes, strict=True))
            return self._unrecorded(sent, work, self._stopped or "beyond the limit of recordings")
        assert kind.results is not None
        extras = kind.results.fill(tensors, figures, self._record.deferred_values)
        self._record.commit_deferred_values()
        return extras

    def _send(self, window: MicroBatches) -> Batches:
        return self._strategy.batches_to_device(window.batches, window.sizes, window.same_shapes)

    def _unrecorded(self, batches: Batches, work: Work, reason: str) -> list[Any]:
        extras = work(batches)
        self._run.accel.finish_step(self._training)
        self._account.traced[reason] += 1
        self._expects_changes = True
        return extras

    def _present_state(self) -> PythonState:
        """What the steps can see now. If that has changed, no recording holds."""
        expected, self._expects_changes = self._expects_changes, False
        if self._state is not None and self._state.is_unchanged():
            return self._state
        changes = self._renew_state()
        surprises = [change.name for change in changes if not (expected or change.expected)]
        if surprises:
            self._warn(_warnings.changed_between_steps(surprises[0], self._run.step))
        assert self._state is not None
        return self._state

    def _renew_state(self) -> list[Change]:
        changes = [] if self._state is None else self._state.changes()
        if changes:
            for kind in self._kinds.values():
                kind.recording, kind.unchecked, kind.disagreements = None, None, 0
        self._state = PythonState(self._roots)
        return changes

    def _kind_of(self, variant: Hashable, sizes: list[int | None], shapes: Shapes) -> _Kind | None:
        """None if the step is not to be recorded."""
        layout = (variant, *sizes, *shapes.layout)
        key = (layout, *shapes.values)
        kind = self._kinds.get(key)
        if shapes.values:
            self._new_values[layout] = 0 if kind else self._new_values.get(layout, 0) + 1
            if self._new_values[layout] > _MOST_DISAGREEMENTS:
                shapes.obstacle = "has a Python number or string in its batch that changes from batch to batch"
        if shapes.obstacle:
            self.give_up(shapes.obstacle)
            return None
        if kind is None or kind.recording is None:
            if sum(each.recording is not None for each in self._kinds.values()) >= MOST_RECORDINGS:
                self._warn(_warnings.too_many_shapes(MOST_RECORDINGS))
                return None
            if len(self._kinds) >= _MOST_KINDS:
                self._kinds = {each: kind for each, kind in self._kinds.items() if kind.recording is not None}
                self._new_values = {}
            kind = self._kinds.setdefault(key, kind or _Kind())
        return kind

    def _reason_to_trace(self, kind: _Kind, inputs: StepInputs) -> str:
        if kind.recording is None:
            return "to record"
        if not kind.recording.accepts(inputs):
            self._check(kind)
            kind.recording = None
            return "after a change of the optimizer"
        if kind.traced_in_round != self._round or self._steps - kind.traced_at >= CHECK_EVERY:
            return "to check"
        return ""

    def _replay(self, kind: _Kind, step: _Step) -> list[Tensor] | None:
        assert kind.recording is not None
        tensors = kind.recording.replay(step.inputs, step)
        if tensors is None:
            Results(step.figures, self._record.deferred_values, [])  # What the failed attempt has left is dropped.
            self.give_up("cannot be captured by the device")
        else:
            self._account.replayed += 1
            kind.unchecked = step
        return tensors

    def _trace(self, kind: _Kind, step: _Step, reason: str) -> list[Tensor]:
        assert self._state is not None
        guards = Guards(self._run, self._state, self._optimizers)
        suspect = kind.was_obstructed or self._obstructed > 0
        locate = suspect or kind.recording is not None
        with guards.watching(locate=suspect):
            tensors, trace = self._recorder.trace(step.inputs, step, locate)
        self._account.traced[reason] += 1
        obstacle = guards.obstacle or trace.obstacle
        if kind.recording is not None and not (self._agrees(kind, step, trace, obstacle) and not obstacle):
            kind.recording = None
        if not self._state.is_unchanged():
            self._renew_state()
        self._judge(kind, trace, step.results, obstacle)
        kind.traced_at, kind.traced_in_round, kind.checked_at = self._steps, self._round, self._run.step + 1
        return tensors

    def _check(self, kind: _Kind) -> None:
        """Trace the kind's latest replay after the fact, unless the values that it saw have visibly changed since."""
        step = kind.unchecked
        if step is None or self._state is None or (not self._state.is_unchanged() and self._state.changes()):
            return
        assert kind.recording is not None
        with _settings_as(self._optimizers, step.inputs.settings), torch.set_grad_enabled(self._training):
            inputs = dataclasses.replace(step.inputs, settings=settings_of(self._optimizers))
            # Not if a tensor has moved, or a rate that is a tensor has changed: that was seen, and is no staleness.
            if kind.recording.accepts(inputs):
                trace = self._recorder.dry_run(inputs, step)
                self._agrees(kind, step, trace, trace.obstacle)
        kind.unchecked, kind.checked_at = None, self._run.step

    def _agrees(self, kind: _Kind, step: _Step, trace: Trace, obstacle: str) -> bool:
        """Whether the kind's recording does what `step` has just done. If not, its unchecked replays are an error."""
        assert kind.recording is not None
        agrees = (
            not trace.obstacle and _leave_the_same(kind.results, step.results) and kind.recording.agrees_with(trace)
        )
        if not agrees and kind.unchecked is not None:
            self._stale = _warnings.stale(kind.checked_at, self._run.step, self._training, obstacle)
            raise ConfigError(self._stale)
        kind.unchecked = None
        return agrees

    def _judge(self, kind: _Kind, trace: Trace, results: Results | None, obstacle: str) -> None:
        """Make a recording from the kind's last two traces, or give up."""
        earlier, same_results = kind.trace, _leave_the_same(kind.results, results)
        kind.trace, kind.results = None if obstacle else trace, results
        # A kind's first step may set things up, so only a second in a row shows a habit.
        self._obstructed = self._obstructed + 1 if obstacle else 0
        habit = kind.was_obstructed or self._obstructed > _MOST_DISAGREEMENTS
        kind.was_obstructed = bool(obstacle)
        if obstacle:
            if habit:
                self.give_up(obstacle)
        elif kind.recording is None and earlier is not None:
            kind.recording = self._recorder.record(earlier, trace) if same_results else None
            kind.disagreements = 0 if kind.recording else kind.disagreements + 1
            if kind.disagreements >= _MOST_DISAGREEMENTS:
                self.give_up("computes with Python numbers or branches that differ from step to step")

    def _warn(self, text: str) -> None:
        self._run.warn(text, "capture")


def _leave_the_same(first: Results | None, second: Results | None) -> bool:
    return first is not None and second is not None and first.pattern() == second.pattern()


@contextlib.contextmanager
def _settings_as(optimizers: Sequence[Optimizer], settings: GroupSettings) -> Iterator[None]:
    """Give the optimizers an earlier step's settings for a while, as a schedule has moved on since."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    with contextlib.ExitStack() as stack:
        for group, earlier in zip(groups, settings, strict=True):
            names = [name for name in earlier if name != "params" and not isinstance(group.get(name), Tensor)]
            stack.callback(group.update, {name: group.get(name) for name in names})
            group.update({name: earlier[name] for name in names})
        yield
