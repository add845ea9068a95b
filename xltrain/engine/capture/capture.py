"""Decides for each step whether it is replayed, traced in order to record or check it, or run unrecorded.

The package's docstring explains those terms. The device's `StepRecorder` does the tracing and the replaying.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from xltrain._utils.console import counted
from xltrain.accel.recording import (
    HUGGING_FACE_MASK_ADVICE,
    Hyperparameters,
    Recording,
    StepInputs,
    StepRecorder,
    Trace,
    hyperparameters_of,
)
from xltrain.data.micro_batches import MicroBatches
from xltrain.distributed.strategy import Batches, Strategy
from xltrain.engine.capture.guards import Change, PythonState, SideEffectGuard
from xltrain.engine.capture.step_io import BatchSignature, StepOutputs
from xltrain.engine.logger import MetricLogger
from xltrain.engine.metrics import StepMetrics
from xltrain.errors import ConfigError
from xltrain.hooks import Run

CHECK_EVERY = 200
"""A recording is compared with a new trace after at most this many steps."""
MAX_RECORDINGS = 32
_MAX_CACHE_ENTRIES = 256
_MAX_FAILED_ATTEMPTS = 4
"""After about this many steps in a row that could not be recorded, the stage stops trying."""

Work = Callable[[Batches], list[Any]]
"""A step's tensor work. It adds to the step's metrics, and returns further tensors and plain values in a flat list."""


class Capture:
    """Runs the steps of one stage, training or evaluation, with a cache of recordings keyed by their batches' shapes.

    `roots` are the objects and functions whose Python the steps run. A change in any of them drops all recordings.
    """

    def __init__(
        self,
        recorder: StepRecorder[Trace],
        roots: Mapping[str, Any],
        optimizers: Sequence[Optimizer],
        *,
        run: Run,
        strategy: Strategy,
        logger: MetricLogger,
        stats: ReplayStats,
    ) -> None:
        self._recorder = recorder
        self._roots = {**roots, **{f"optimizer {index}": each for index, each in enumerate(optimizers)}}
        self._optimizers = optimizers
        self._run = run
        self._strategy = strategy
        self._logger = logger
        self._stats = stats
        self._training = bool(optimizers)
        self._cache: dict[Hashable, _CacheEntry] = {}
        self._misses_by_structure: dict[Hashable, int] = {}
        """For a batch structure, how many steps in a row have had Python values in it that were not seen before."""
        self._python_state: PythonState | None = None
        self._steps = 0
        self._round = 0
        self._expects_changes = True
        self._obstacles_in_a_row = 0
        self._disabled_reason = ""
        self._stale_error = ""

    def step(self, batches: MicroBatches, variant: Hashable, work: Work, metrics: StepMetrics) -> list[Any]:
        """Do what `work` would do on these micro-batches, and return what it would.

        `variant` tells different `work` functions apart, such as by the phases that are due. `work` adds to `metrics`.
        """
        if self._disabled_reason:
            return self._run_unrecorded(self._to_device(batches), work, self._disabled_reason)
        self._steps += 1
        data, sizes = batches.batches, batches.sizes
        if not self._recorder.takes_host_batches:
            sent = self._to_device(batches)
            if self._strategy.splits_step:
                return self._run_unrecorded(sent, work, "with a graph for each micro-batch")
            data, sizes = [batch for batch, _ in sent], [size for _, size in sent]
        signature, state = BatchSignature(data), self._current_python_state()
        entry = self._look_up(variant, sizes, signature)
        hyperparameters = hyperparameters_of(self._optimizers)
        inputs = StepInputs(data, signature.tensors, state.tensors, self._optimizers, hyperparameters, self._training)
        step, tensors = _Step(inputs, work, sizes, metrics, self._logger), None
        if entry is not None:
            reason = self._reason_to_trace(entry, inputs)
            tensors = self._trace(entry, step, reason) if reason else self._replay(entry, step)
        if entry is None or tensors is None:
            if self._recorder.takes_host_batches:
                sent = self._to_device(batches)
            return self._run_unrecorded(sent, work, self._disabled_reason or "beyond the limit of recordings")
        assert entry.outputs is not None
        returned = entry.outputs.fill(tensors, metrics, self._logger.deferred_values)
        self._logger.commit_deferred_values()
        return returned

    def begin_round(self) -> None:
        """An epoch or an evaluation begins: each recording is checked against a trace before it is replayed again."""
        self._round += 1
        self._expects_changes = True

    def expect_changes(self) -> None:
        """Something other than a step has run on the task, so a change that the next step finds needs no warning."""
        self._expects_changes = True

    def check(self) -> None:
        """Raise if a replay since the last check was stale. Once it has raised, it does so in every later call."""
        if self._stale_error:
            raise ConfigError(self._stale_error)
        for entry in self._cache.values():
            self._check_last_replay(entry)

    def give_up(self, obstacle: str) -> None:
        """Check the replays so far, warn about the `obstacle`, and run all further steps unrecorded."""
        self.check()
        self._warn(_obstacle_warning(obstacle, self._training))
        self.disable(f"as the step {obstacle}")

    def disable(self, reason: str) -> None:
        """Drop the recordings. Further steps run unrecorded, and are counted under `reason`."""
        self._disabled_reason, self._cache, self._python_state = reason, {}, None

    def _to_device(self, batches: MicroBatches) -> Batches:
        return self._strategy.batches_to_device(batches.batches, batches.sizes, batches.same_shapes, batches.counts)

    def _run_unrecorded(self, batches: Batches, work: Work, reason: str) -> list[Any]:
        returned = work(batches)
        self._run.accel.finish_step(self._training)
        self._stats.not_replayed[reason] += 1
        self._expects_changes = True
        return returned

    def _current_python_state(self) -> PythonState:
        """The Python values that a step can reach now. If they have changed, the recordings are dropped."""
        expected, self._expects_changes = self._expects_changes, False
        if self._python_state is not None and self._python_state.is_unchanged():
            return self._python_state
        changes = self._renew_python_state()
        unexpected = [change.name for change in changes if not (expected or change.is_routine)]
        if unexpected:
            self._warn(
                f"capture=true, but {unexpected[0]} was changed after step {self._run.step:,}, in mid-epoch, so the "
                "step is traced again after each such change, with the same results. Keep what changes in a buffer of "
                "the task, and change that in place."
            )
        assert self._python_state is not None
        return self._python_state

    def _renew_python_state(self) -> list[Change]:
        changes = [] if self._python_state is None else self._python_state.changes()
        if changes:
            for entry in self._cache.values():
                entry.recording, entry.unchecked_replay, entry.mismatches = None, None, 0
        self._python_state = PythonState(self._roots)
        return changes

    def _look_up(self, variant: Hashable, sizes: list[int | None], signature: BatchSignature) -> _CacheEntry | None:
        """The cache entry for such a step, which may be new; or None if the step is to run unrecorded."""
        structure = (variant, *sizes, *signature.structure)
        key = (structure, *signature.values)
        entry = self._cache.get(key)
        if signature.values:
            self._misses_by_structure[structure] = 0 if entry else self._misses_by_structure.get(structure, 0) + 1
            if self._misses_by_structure[structure] > _MAX_FAILED_ATTEMPTS:
                signature.obstacle = "has a Python number or string in its batch that changes from batch to batch"
        if signature.obstacle:
            self.give_up(signature.obstacle)
            return None
        if entry is None or entry.recording is None:
            if sum(each.recording is not None for each in self._cache.values()) >= MAX_RECORDINGS:
                self._warn(
                    f"capture=true has recorded {MAX_RECORDINGS} shapes of batch, which is its limit, so further ones "
                    "run unrecorded. Pad to fewer shapes, with the buckets of xltrain.data's batch and pad stages or "
                    "in collate_fn."
                )
                return None
            if len(self._cache) >= _MAX_CACHE_ENTRIES:
                self._cache = {other: each for other, each in self._cache.items() if each.recording is not None}
                self._misses_by_structure = {}
            entry = self._cache.setdefault(key, entry or _CacheEntry())
        return entry

    def _reason_to_trace(self, entry: _CacheEntry, inputs: StepInputs) -> str:
        """Empty if the step may be replayed. The reasons appear in the run's summary."""
        if entry.recording is None:
            return "to record"
        if not entry.recording.accepts(inputs):
            self._check_last_replay(entry)
            entry.recording = None
            return "after a change of the optimizer"
        if entry.traced_in_round != self._round or self._steps - entry.traced_at >= CHECK_EVERY:
            return "to check"
        return ""

    def _replay(self, entry: _CacheEntry, step: _Step) -> list[Tensor] | None:
        assert entry.recording is not None
        captures = entry.recording.needs_capture
        tensors = entry.recording.replay(step.inputs, step)
        if tensors is None:
            StepOutputs(step.metrics, self._logger.deferred_values, [])  # Discards what the failed attempt has added.
            self.give_up("cannot be captured by the device")
            return None
        if captures:
            self._stats.not_replayed["to capture"] += 1
        else:
            self._stats.replayed += 1
        entry.unchecked_replay = step
        return tensors

    def _trace(self, entry: _CacheEntry, step: _Step, reason: str) -> list[Tensor]:
        """Run the step's Python under the guards. Its trace checks the entry's recording, or helps to make one."""
        assert self._python_state is not None
        guard = SideEffectGuard(self._run, self._python_state, self._optimizers)
        # Finding an obstacle's line is slow, so it is done only where one is likely, or would be an error.
        expects_obstacle = entry.had_obstacle or self._obstacles_in_a_row > 0
        with guard.watching(locate=expects_obstacle):
            tensors, trace = self._recorder.trace(step.inputs, step, expects_obstacle or entry.recording is not None)
        self._stats.not_replayed[reason] += 1
        obstacle = guard.obstacle or trace.obstacle
        if entry.recording is not None and (not self._verify_recording(entry, step, trace, obstacle) or obstacle):
            entry.recording = None
        if not self._python_state.is_unchanged():
            self._renew_python_state()
        self._record_or_give_up(entry, trace, step.outputs, obstacle)
        entry.traced_at, entry.traced_in_round, entry.checked_at = self._steps, self._round, self._run.step + 1
        return tensors

    def _record_or_give_up(self, entry: _CacheEntry, trace: Trace, outputs: StepOutputs | None, obstacle: str) -> None:
        """Make a recording if the entry's last two traces agree. Give up on the stage if that keeps failing."""
        earlier, same_outputs = entry.trace, _same_outputs(entry.outputs, outputs)
        entry.trace, entry.outputs = None if obstacle else trace, outputs
        # The first step of a shape may initialize things, so an obstacle counts only if it recurs.
        self._obstacles_in_a_row = self._obstacles_in_a_row + 1 if obstacle else 0
        recurs = entry.had_obstacle or self._obstacles_in_a_row > _MAX_FAILED_ATTEMPTS
        entry.had_obstacle = bool(obstacle)
        if obstacle:
            if recurs:
                self.give_up(obstacle)
        elif entry.recording is None and earlier is not None:
            entry.recording = self._recorder.record(earlier, trace) if same_outputs else None
            entry.mismatches = 0 if entry.recording else entry.mismatches + 1
            if entry.mismatches >= _MAX_FAILED_ATTEMPTS:
                self.give_up("computes with Python numbers or branches that differ from step to step")

    def _check_last_replay(self, entry: _CacheEntry) -> None:
        """Trace the entry's last replay after the fact, unless the Python values that it saw have changed since."""
        step, state = entry.unchecked_replay, self._python_state
        if step is None or state is None or (not state.is_unchanged() and state.changes()):
            return
        assert entry.recording is not None
        with _rewound(self._optimizers, step.inputs.hyperparameters), torch.set_grad_enabled(self._training):
            inputs = dataclasses.replace(step.inputs, hyperparameters=hyperparameters_of(self._optimizers))
            # It is refused if a tensor has moved or a tensor `lr` has changed. That was seen, so nothing is stale.
            if entry.recording.accepts(inputs):
                trace = self._recorder.dry_run(inputs, step)
                self._verify_recording(entry, step, trace, trace.obstacle)
        entry.unchecked_replay, entry.checked_at = None, self._run.step

    def _verify_recording(self, entry: _CacheEntry, step: _Step, trace: Trace, obstacle: str) -> bool:
        """Whether the recording does what `step` has just done. If not, and it has unchecked replays, this raises."""
        assert entry.recording is not None
        agrees = (
            not trace.obstacle and _same_outputs(entry.outputs, step.outputs) and entry.recording.agrees_with(trace)
        )
        if not agrees and entry.unchecked_replay is not None:
            self._stale_error = _stale_message(entry.checked_at, self._run.step, self._training, obstacle)
            raise ConfigError(self._stale_error)
        entry.unchecked_replay = None
        return agrees

    def _warn(self, text: str) -> None:
        self._run.warn(text, "capture")


@dataclass
class _CacheEntry:
    """What is known about the steps that have the same variant and the same `BatchSignature`."""

    trace: Trace | None = None
    """The last trace, unless it had an obstacle."""
    outputs: StepOutputs | None = None
    """The outputs of the last traced step, which each replay fills with its own tensors."""
    recording: Recording[Trace] | None = None
    unchecked_replay: _Step | None = None
    """The last replay, until a trace has shown that the step's Python still does the same."""
    traced_at: int = 0
    """The stage's own count of steps at the last trace."""
    traced_in_round: int = -1
    checked_at: int = 0
    """The last `run.step` that is known not to be stale."""
    mismatches: int = 0
    """How many traces in a row have differed from the one before."""
    had_obstacle: bool = False


@dataclass
class _Step:
    """One step as the `StepFunction` that a recorder takes: batches in, tensors out."""

    inputs: StepInputs
    work: Work
    sizes: list[int | None]
    metrics: StepMetrics
    logger: MetricLogger
    outputs: StepOutputs | None = None
    """Set once its Python has run."""

    def __call__(self, batches: list[Any]) -> list[Tensor]:
        with self.logger.deferring_values() as logged:
            returned = self.work(list(zip(batches, self.sizes, strict=True)))
            self.outputs = StepOutputs(self.metrics, logged, returned)
        return self.outputs.take_tensors()


@dataclass
class ReplayStats:
    """How many steps of one stage this process has replayed, and why it has not replayed the others."""

    replayed: int = 0
    not_replayed: Counter[str] = field(default_factory=Counter)

    @property
    def steps(self) -> int:
        return self.replayed + self.not_replayed.total()

    def summary(self) -> dict[str, Any]:
        share = self.replayed / max(self.steps, 1)
        return {"steps": self.steps, "replayed": self.replayed, "share": share, "traced": dict(self.not_replayed)}

    def describe(self, stage: str) -> str:
        reasons = "; ".join(f"{count:,} {reason}" for reason, count in self.not_replayed.most_common())
        steps = counted(self.steps, f"{stage} step")
        return f"replayed {self.replayed / self.steps:.0%} of {steps} (traced: {reasons})"


def _same_outputs(first: StepOutputs | None, second: StepOutputs | None) -> bool:
    return first is not None and second is not None and first.signature() == second.signature()


@contextlib.contextmanager
def _rewound(optimizers: Sequence[Optimizer], hyperparameters: Hyperparameters) -> Iterator[None]:
    """Temporarily give the optimizers an earlier step's hyperparameters, since a scheduler has changed them since."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    with contextlib.ExitStack() as stack:
        for group, earlier in zip(groups, hyperparameters, strict=True):
            names = [name for name in earlier if name != "params" and not isinstance(group.get(name), Tensor)]
            stack.callback(group.update, {name: group.get(name) for name in names})
            group.update({name: earlier[name] for name in names})
        yield


_REMEDIES = {
    ("attention_mask", "masking_utils", "attn_mask"): HUGGING_FACE_MASK_ADVICE,
    ("torchmetrics",): "Make the metric with validate_args=False, and call its update().",
    ("reads a tensor",): "Leave values as tensors, and use torch.where in place of an if.",
    ("sends a tensor",): "Make it once, as a buffer of the task.",
    ("keeps count",): "Adam and AdamW with their default kernel, SGD, and optimizers with capturable=True don't.",
    ("in its batch",): "Leave only tensors in the batch.",
    ("random generator",): "Draw on the device, as in torch.rand((), device=self.run.device).",
    ("on_before_update",): "Use gradient_clip_val, or on_update.",
    ("on_batch_end",): "Return what it needs among the step's metrics, or use on_step_end.",
}
"""The first entry with a phrase that occurs in an obstacle's text gives the remedy."""


def _obstacle_warning(obstacle: str, training: bool) -> str:
    remedies = (text for phrases, text in _REMEDIES.items() if any(phrase in obstacle for phrase in phrases))
    remedy = next(remedies, "Keep what changes in a buffer of the task, and change that in place.")
    step = "training step" if training else "evaluation step"
    return (
        f"capture=true, but the {step} {obstacle}, so it runs unrecorded, with the same results. {remedy} "
        "Or set capture=false."
    )


def _stale_message(last_checked: int, step: int, training: bool, obstacle: str) -> str:
    cause = f"it now {obstacle}" if obstacle else "it depends on something that capture can't watch, such as a file"
    effect = f"The evaluation at step {step:,} may have replayed stale steps, so its metrics were dropped"
    if training:
        effect = f"Steps {last_checked + 1:,} to {step:,} may have been replayed stale, so the weights were not saved"
    return (
        f"capture=true, but the step no longer does what was recorded: {cause}. {effect}. Resume from the last "
        "checkpoint with capture=false, or keep what changes in a buffer of the task."
    )
