"""The engine's entry point to `engine.capture`: creates a `Capture` for each stage, and reports on them together."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.optim import Optimizer

from xltrain.accel.placement import check_aliases
from xltrain.distributed.strategy import Strategy
from xltrain.engine.capture.capture import Capture, ReplayStats
from xltrain.engine.hooks import HookRunner
from xltrain.engine.logger import MetricLogger
from xltrain.engine.metrics import REPLAYED_SHARE
from xltrain.hooks import Run
from xltrain.settings import Settings


class CaptureManager:
    """Owns the captures of one run. If the setting is off, or the device has no recorder, there are none."""

    def __init__(self, settings: Settings, run: Run, strategy: Strategy, logger: MetricLogger) -> None:
        # `capture=xla` is meant for a TPU, so one under TorchTPU is asked too, and says that it records nothing.
        is_wanted = settings.capture is True or (settings.capture == "xla" and run.accel.kind in ("xla", "tpu"))
        self._recorder = run.accel.recorder(settings.compile) if is_wanted else None
        self._run = run
        self._strategy = strategy
        self._logger = logger
        self._stats_by_stage: dict[str, ReplayStats] = {}
        self._captures: list[Capture] = []
        self._disabled_reason = "" if self._recorder is None else self._recorder.disabled_reason
        if settings.precision == "fp16":
            self._disabled_reason = "fp16's loss scaler reads on the host; bf16 needs none"
        elif strategy.step_comm.world_size > 1:
            self._disabled_reason = "several processes exchange their gradients"
        elif strategy.is_sharded and not run.accel.one_program:
            self._disabled_reason = "parallel=fsdp gathers weights from the host"
        elif settings.recompute:
            self._disabled_reason = "recompute sets the random generators from the host"

    def make(self, stage: str, roots: Mapping[str, Any], optimizers: Sequence[Optimizer] = ()) -> Capture | None:
        """The capture for `training` or `evaluation`, or None if the run records nothing.

        `roots` are the functions that the step calls, by name. They are watched for changes, as is the task.
        """
        if self._recorder is None:
            return None
        capture = Capture(
            self._recorder,
            {type(self._run.task).__name__: self._run.task, **roots},
            optimizers,
            run=self._run,
            strategy=self._strategy,
            logger=self._logger,
            stats=self._stats_by_stage.setdefault(stage, ReplayStats()),
        )
        if self._disabled_reason:
            self._run.say(f"capture: steps run unrecorded, as {self._disabled_reason}")
            capture.disable(f"as {self._disabled_reason}")
        self._captures.append(capture)
        return capture

    def for_training(self, steps: Sequence[Callable[..., Any]], hooks: HookRunner) -> Capture | None:
        """`make` for the training stage. `steps` are the step functions of its phases."""
        in_step = [hook for name in ("on_update", "on_gradients", "vetoes_update") for hook in hooks.named(name)]
        roots = {f"step {index}": each for index, each in enumerate([*steps, *in_step])}
        capture = self.make("training", roots, self._run.optimizers)
        for name in ("on_before_update", "on_batch_end"):
            if capture is not None and hooks.named(name):
                self.turn_off(capture, name)
        return capture

    def turn_off(self, capture: Capture, hook: str) -> None:
        """Have a stage run unrecorded, as a replay could not serve that hook."""
        if not self._disabled_reason:
            capture.give_up(f"has an {hook} hook")

    def check(self) -> None:
        """Raise if the weights may differ from what the task's Python would have computed.

        That is so after a stale replay, or if tensors that shared memory on the host have diverged on the device. Call
        it on all processes, before weights leave the run.
        """
        check_aliases(self._run.task, self._run.accel.to_host)
        for capture in self._captures:
            capture.check()

    def expect_changes(self) -> None:
        """Something other than a step has run, such as a validation, so a changed attribute needs no warning."""
        for capture in self._captures:
            capture.expect_changes()

    def scalars(self) -> dict[str, float]:
        """The fraction of training steps that were replayed, for the trackers."""
        training = self.summary().get("training")
        return {} if training is None else {REPLAYED_SHARE: training["share"]}

    def summary(self) -> dict[str, Any]:
        """The `capture` entry of `summary.json`."""
        return {stage: stats.summary() for stage, stats in self._stats_by_stage.items() if stats.steps}

    def describe(self) -> str:
        """The same as one line, training first; empty if there were no captures."""
        stages = sorted(self.summary(), key=lambda stage: stage != "training")
        parts = [self._stats_by_stage[stage].describe(stage) for stage in stages]
        return f"capture: {', and '.join(parts)}" if parts else ""

    def close(self) -> None:
        """Free the recordings, which the task's `run` attribute would otherwise keep alive."""
        for capture in self._captures:
            capture.disable("")
        self._captures, self._recorder = [], None
