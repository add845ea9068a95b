"""A trial: a short fit of a job's task that changes no run. `mode=find_lr` makes one, and `find_batch_size` several."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import inspect
import sys
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

import torch
from torch.optim import Optimizer

import xltrain as xt
from xltrain.accel import Accelerator
from xltrain.app.config.job import Job
from xltrain.app.run.build import engine_keywords, lightning_module_of
from xltrain.app.run.parts import JobParts
from xltrain.callbacks import Profiler, Progress, SpikeGuard, TensorBoard
from xltrain.callbacks.monitor import MetricMonitor

# These save, stop or report on a run, or would hide that the loss diverges. So does any callback with an `on_save`.
_LEFT_OUT = (MetricMonitor, Profiler, Progress, SpikeGuard, TensorBoard)

MakeOptimizer = Callable[..., Optimizer]


class Trial(xt.Callback):
    """Trains with the job's settings, but with no checkpoint, tracker, remote copy or schedule.

    Attributes:
        phases: What the task's `optimizers` has returned, as phases.
        learning_rates: That of each parameter group, as the task has built it.
    """

    def __init__(self, job: Job) -> None:
        self.job = job
        self.phases: list[xt.Phase] = []
        self.learning_rates: list[float] = []

    def lr_factor(self, step: int) -> float:
        """What all learning rates are multiplied by, after `step` steps."""
        raise NotImplementedError

    def fit(self, accel: Accelerator, steps: int, validates: bool, **settings: Any) -> xt.Result:
        """Train for at most `steps` steps, from the weights of `resume` or `init`. `settings` are `Engine`'s."""
        job, config = self.job, self.job.config
        keywords = engine_keywords(job)
        kept = list(filter(_applies, keywords["callbacks"]))
        keywords |= dict.fromkeys(("max_epochs", "max_tokens", "max_time", "remote", "scheduler"))
        keywords |= {"max_steps": steps, "epoch": xt.Steps(steps), "callbacks": [self, *kept], "trackers": []}
        keywords |= {"fast_dev_run": False, "progress": False, "log_every_n_steps": 1, "num_sanity_val_steps": 0}
        keywords |= {"val_check_interval": 1.0, "check_val_every_n_epoch": 1, **settings}
        engine = xt.Engine(accel=accel, config=copy.deepcopy(job.resolved), **keywords)
        parts = JobParts(job)
        train, val = parts.required_data("train"), parts.data("val") if validates else None
        task = parts.task
        _restrict_hooks(task)
        build = task.optimizers
        task.optimizers = lambda make: self.build_optimizers(task, build, make)  # type: ignore[method-assign]
        if config.resume is not None:
            return engine.fit(task, train, val, init=config.resume)
        return engine.fit(
            task, train, val, init=config.init, init_skip=config.init_skip, init_rename=config.init_rename
        )

    def build_optimizers(self, task: xt.Task, build: Callable[[MakeOptimizer], Any], make: MakeOptimizer) -> Any:
        """Stands in for the task's `optimizers`, which is `build`, and takes the phases' own schedulers away."""
        # The engine has no folder, so it writes nothing. The user's code may need one.
        task.run.run_dir = self.job.folder
        built = build(make)
        if (module := lightning_module_of(task)) is not None:
            for config in module.trainer.lr_scheduler_configs:
                config.frequency = sys.maxsize  # It never advances, but the module can still read it.
        self.phases = [dataclasses.replace(each, scheduler=None) for each in as_phases(task, built)]
        self.learning_rates = learning_rates(self.phases)
        return self.phases if any(phase.name for phase in self.phases) else built

    def on_start(self, run: xt.Run) -> None:
        run.after_hooks(lambda: self._set_learning_rates(run))

    def on_step_end(self, run: xt.Run) -> None:
        run.after_hooks(lambda: self._set_learning_rates(run))  # Last, as another callback may schedule them.

    def _set_learning_rates(self, run: xt.Run) -> None:
        factor = self.lr_factor(run.step)
        for group, lr in zip(_groups(self.phases), self.learning_rates, strict=False):
            if isinstance(group["lr"], torch.Tensor):
                group["lr"].fill_(lr * factor)
            else:
                group["lr"] = lr * factor


def _applies(callback: xt.Callback) -> bool:
    return not isinstance(callback, _LEFT_OUT) and type(callback).on_save is xt.Callback.on_save


def _restrict_hooks(task: Any) -> None:
    """Leave out the task's own `on_save`, and those of its own callbacks that don't apply to a trial."""

    def takes_run(name: str) -> bool:  # If not, it is a helper.
        method = getattr(type(task), name, None)
        names = list(inspect.signature(method).parameters) if inspect.isfunction(method) else []
        return len(names) > 1 and names[1].lstrip("_") in ("run", "")

    def callbacks(self: xt.Task, run: xt.Run) -> list[xt.Callback]:
        return list(filter(_applies, type(task).callbacks(self, run)))

    if takes_run("on_save"):
        task.on_save = MethodType(xt.Callback.on_save, task)
    if takes_run("callbacks") and list(inspect.signature(task.callbacks).parameters) == ["run"]:
        task.callbacks = MethodType(callbacks, task)


def as_phases(task: xt.Task, built: Any) -> list[xt.Phase]:
    """What `task.optimizers` has returned, as phases. Empty if it is no such thing, which the engine then reports."""
    listed = list(built) if isinstance(built, Sequence) else [built]
    if all(isinstance(each, Optimizer) for each in listed):
        return [xt.Phase("", listed, task.step)]
    return listed if all(isinstance(each, xt.Phase) for each in listed) else []


def learning_rates(phases: list[xt.Phase]) -> list[float]:
    """Each parameter group's, before any scheduler. Empty if one has none."""
    with contextlib.suppress(KeyError, TypeError):
        return [float(group.get("initial_lr", group["lr"])) for group in _groups(phases)]
    return []


def _groups(phases: list[xt.Phase]) -> list[dict[str, Any]]:
    optimizers = dict.fromkeys(optimizer for phase in phases for optimizer in phase.optimizers)
    return [group for optimizer in optimizers for group in optimizer.param_groups]
