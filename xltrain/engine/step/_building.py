"""Turns a task's phases into updates that are ready to run."""

from __future__ import annotations

from collections.abc import Callable

from torch.optim import Optimizer

from xltrain.accel import Accelerator, OptimizerStep
from xltrain.distributed._base import Strategy
from xltrain.distributed._gradients import LossScaler
from xltrain.engine._label_weights import weighted_by_labels
from xltrain.engine.metrics._figures import Figures
from xltrain.engine.step._closure import ClosureUpdate, check_possible
from xltrain.engine.step._optimizers import needs_closure, params_of
from xltrain.engine.step._update import Rules, Update
from xltrain.settings import Settings
from xltrain.task import Phase, Task


def build_updates(
    task: Task,
    phases: list[Phase],
    *,
    settings: Settings,
    accel: Accelerator,
    strategy: Strategy,
    figures: Figures,
    scaling: LossScaler | None,
    before_update: Callable[[], None] | None,
) -> list[Update]:
    """One for each phase. The device may change an optimizer's settings here, so its state is loaded afterwards."""
    trained = {id(param) for phase in phases for param in params_of(phase.optimizer)}
    rules = Rules(
        clip=settings.gradient_clip_val,
        skipping=settings.nonfinite == "skip",
        sparse=any(getattr(module, "sparse", None) is True for module in task.modules()),
        scaling=scaling,
        before_update=before_update,
        untrained=[param for param in task.parameters() if param.requires_grad and id(param) not in trained],
    )
    steppers: dict[Optimizer, OptimizerStep] = {}
    updates = []
    for phase in phases:
        optimizer, kind = phase.optimizer, Update
        if needs_closure(optimizer):
            check_possible(optimizer, settings, accel)
            kind = ClosureUpdate
        if optimizer not in steppers:
            steppers[optimizer] = strategy.stepper(optimizer, must_hold=rules.skipping, fuse=not rules.sparse)
        step = strategy.prepare_step(phase.step, settings.compute_precision, settings.compile)
        step = weighted_by_labels(step, task, task.run.say)
        updates.append(kind(phase, step, steppers[optimizer], rules, strategy, figures))
    task.zero_grad()
    return updates
