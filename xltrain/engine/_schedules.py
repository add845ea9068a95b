"""An optimizer together with its scheduler: building, advancing, saving and restoring the pair."""

from __future__ import annotations

import inspect
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from xltrain import _portable
from xltrain.engine import _monitor
from xltrain.engine._session import Session
from xltrain.errors import ConfigError
from xltrain.task import Schedule

# These choose a kernel, so they belong to the device that a run is on, not to its checkpoint.
_IMPLEMENTATION = ("fused", "foreach", "capturable")


def _takes_total(factory: Any) -> bool:
    if {"total_steps", "steps_per_epoch"} & {key for key, value in getattr(factory, "keywords", {}).items() if value}:
        return False
    try:
        return "total_steps" in inspect.signature(factory).parameters
    except (TypeError, ValueError):
        return False


def _hyperparameters(optimizer: Optimizer) -> list[dict[str, Any]]:
    return [
        {
            key: value.item() if isinstance(value, Tensor) else list(value) if isinstance(value, tuple) else value
            for key, value in group.items()
            if key not in ("params", "param_names", *_IMPLEMENTATION)
        }
        for group in optimizer.param_groups
    ]


def _without_code(state: dict[str, Any]) -> dict[str, Any]:
    """A scheduler's state, less the functions and other objects in it, which its factory makes again."""
    inner = {"_schedulers": list(map(_without_code, state["_schedulers"]))} if "_schedulers" in state else {}
    return {key: value for key, value in (state | inner).items() if _portable.is_portable(value)}


class Scheduled:
    """One optimizer and its schedule, if it has one."""

    def __init__(self, session: Session, optimizer: Optimizer, schedule: Schedule | None) -> None:
        self.optimizer = optimizer
        self.interval = schedule.interval if schedule else None
        self._session = session
        self._monitor = schedule.monitor if schedule else None
        self._configured = _hyperparameters(optimizer)
        self._advances = 0
        self._total: int | None = None
        self._scheduler: Any = None
        if schedule is not None:
            self._build(schedule)

    def _build(self, schedule: Schedule) -> None:
        if _takes_total(schedule.factory):
            by_epochs = schedule.interval == "epoch" and self._session.settings.max_epochs
            self._total = by_epochs or self._session.run.total_steps
            if self._total is None:
                raise ConfigError(
                    "The schedule needs the run's total steps, but the length of an epoch is unknown. Set max_steps; "
                    "or use epoch=steps epoch.steps=1000 with max_epochs; or epoch=exhaust epoch.count=true, which "
                    "reads the data once to count it."
                )
            self._scheduler = schedule.factory(self.optimizer, total_steps=max(self._total, 1))
        else:
            self._scheduler = schedule.factory(self.optimizer)
        self._reads_metric = isinstance(self._scheduler, ReduceLROnPlateau) or self._monitor is not None
        if self._reads_metric and schedule.interval != "eval":
            raise ConfigError(
                f"A plateau scheduler reads a validation metric, so it cannot advance every {schedule.interval}. "
                'Pass Schedule(factory, interval="eval").'
            )
        if isinstance(self._scheduler, ReduceLROnPlateau):
            _monitor.check_mode(self._session, self._monitor, self._scheduler.mode, "The plateau schedule")
        # A step can rightly go without an update, which torch would take for calls in the wrong order.
        self.optimizer._opt_called = True  # type: ignore[attr-defined]

    def advance(self) -> None:
        if self._total is not None and self._advances >= self._total:
            return  # The data was longer than it said, and some schedulers raise past their end.
        self._advances += 1
        if self._reads_metric:
            self._scheduler.step(_monitor.read(self._session, self._monitor, "The schedule"))
        else:
            self._scheduler.step()

    def _kind(self) -> list[Any]:
        return [type(self._scheduler).__name__, self.interval]

    def state_dict(self) -> dict[str, Any]:
        names = {id(param): name for name, param in self._session.task.named_parameters()}
        added = self.optimizer.param_groups[len(self._configured) :]
        return {
            "added_groups": [[names.get(id(param)) for param in group["params"]] for group in added],
            "class": type(self.optimizer).__name__,
            "optimizer": self.optimizer.state_dict(),
            "configured": self._configured,
            "schedule": self._kind(),
            "scheduler": self._scheduler and _without_code(self._scheduler.state_dict()),
            "advances": self._advances,
            "total": self._total,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        optimizer, saved = self.optimizer, state["optimizer"]
        params = dict(self._session.task.named_parameters())
        for names in state["added_groups"] if len(optimizer.param_groups) == len(state["configured"]) else ():
            optimizer.add_param_group({"params": [params[name] for name in names if name in params]})
        before, now = (
            f"{kind} with groups of {[len(group['params']) for group in groups]} parameters"
            for kind, groups in (
                (state["class"], saved["param_groups"]),
                (type(optimizer).__name__, optimizer.param_groups),
            )
        )
        if before != now:
            raise ConfigError(
                f"The checkpoint's optimizer is {before}, but this run's is {now}. Go back to that optimizer, or use "
                "init in place of resume to take the weights alone."
            )
        changes = self._changes(state)
        if changes:
            self._session.console.say(f"resume: {'; '.join(changes)}, so the schedule is rebuilt up to this step")
            self._catch_up(state)
        else:
            self._advances = state["advances"]
            if self._scheduler is not None:
                self._scheduler.load_state_dict(state["scheduler"])
        groups = [
            {**own, "params": group["params"]}
            if changes
            else {**group, **{key: own[key] for key in _IMPLEMENTATION if key in own}}
            for group, own in zip(saved["param_groups"], optimizer.param_groups, strict=True)
        ]
        optimizer.state.clear()  # Or the device would hold two states for a moment.
        optimizer.load_state_dict({**saved, "param_groups": groups})

    def _changes(self, state: dict[str, Any]) -> list[str]:
        pairs = [("the total", state["total"], self._total), ("the scheduler", state["schedule"], self._kind())]
        for before, now in zip(state["configured"], self._configured, strict=False):
            pairs += [(key, before[key], now[key]) for key in now if key in before]
        return list(
            dict.fromkeys(f"{name} was {before} and is now {now}" for name, before, now in pairs if before != now)
        )

    def _catch_up(self, state: dict[str, Any]) -> None:
        if self._scheduler is None or self._reads_metric:
            return
        run = self._session.run
        for _ in range({"step": run.step, "epoch": run.epoch}.get(self.interval or "", state["advances"])):
            self.advance()
