"""The recorded steps of one run, over all of its stages."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch.optim import Optimizer

from xltrain.accel._placement import check_ties
from xltrain.distributed.strategy import Strategy
from xltrain.engine.capture._account import Account
from xltrain.engine.capture._capture import Capture
from xltrain.engine.hooks import HookRunner
from xltrain.engine.logger import MetricLogger
from xltrain.engine.metrics import REPLAYED_SHARE
from xltrain.hooks import Run
from xltrain.settings import Settings


class CaptureManager:
    """Makes each stage's `Capture`, and keeps the accounts."""

    def __init__(self, settings: Settings, run: Run, strategy: Strategy, record: MetricLogger) -> None:
        self._recorder = run.accel.recorder(settings.compile) if settings.capture in (True, run.accel.kind) else None
        self._run = run
        self._strategy = strategy
        self._record = record
        self._accounts: dict[str, Account] = {}
        self._made: list[Capture] = []
        self._refusal = "" if self._recorder is None else self._recorder.refusal
        if settings.precision == "fp16":
            self._refusal = "fp16's loss scaler reads on the host; bf16 needs none"
        elif strategy.step_comm.world_size > 1:
            self._refusal = "several processes exchange their gradients"
        elif strategy.is_sharded and not run.accel.one_program:
            self._refusal = "parallel=fsdp gathers weights from the host"
        elif settings.recompute:
            self._refusal = "recompute sets the random generators from the host"

    def make(self, stage: str, roots: Mapping[str, Any], optimizers: Sequence[Optimizer] = ()) -> Capture | None:
        """None if the run records nothing. `stage` is `training` or `evaluation`."""
        if self._recorder is None:
            return None
        account = self._accounts.setdefault(stage, Account())
        roots = {type(self._run.task).__name__: self._run.task, **roots}
        capture = Capture(
            self._recorder,
            roots,
            optimizers,
            run=self._run,
            strategy=self._strategy,
            record=self._record,
            account=account,
        )
        if self._refusal:
            self._run.say(f"capture: steps run unrecorded, as {self._refusal}")
            capture.stop(f"as {self._refusal}")
        self._made.append(capture)
        return capture

    def for_training(self, steps: list[Any], hooks: HookRunner) -> Capture | None:
        """`steps` are the phases' functions."""
        functions = [*steps, *hooks.named("on_update")]
        capture = self.make("training", {f"step {at}": each for at, each in enumerate(functions)}, self._run.optimizers)
        if capture is not None and hooks.named("on_before_update") and not self._refusal:
            capture.give_up("has an on_before_update hook")
        return capture

    def check(self) -> None:
        """Raise if the device has strayed from the task's Python: by a stale replay, or by a tie that it has lost.

        Call it on all processes, before weights leave the run.
        """
        check_ties(self._run.task, self._run.accel.to_host)
        for capture in self._made:
            capture.check()

    def expect_changes(self) -> None:
        for capture in self._made:
            capture.expect_changes()

    def scalars(self) -> dict[str, float]:
        """The share of the training steps that were replayed, for the trackers."""
        training = self.summary().get("training")
        return {} if training is None else {REPLAYED_SHARE: training["share"]}

    def summary(self) -> dict[str, Any]:
        return {stage: account.summary() for stage, account in self._accounts.items() if account.steps}

    def describe(self) -> str:
        lines = [account.line(stage) for stage, account in self._accounts.items() if account.steps]
        return f"capture: {', and '.join(sorted(lines, key=lambda line: 'training' not in line))}" if lines else ""

    def close(self) -> None:
        """Free the recordings, which a task's `run` would otherwise keep alive."""
        for capture in self._made:
            capture.stop("")
        self._made, self._recorder = [], None
