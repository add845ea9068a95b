"""An optimizer together with its scheduler: building, advancing, saving and restoring the pair."""

from __future__ import annotations

import inspect
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from xltrain import schedules
from xltrain._utils import serialization
from xltrain._utils.metric_direction import doubt_about_mode, required
from xltrain._utils.weight_names import uncompiled_name
from xltrain.errors import ConfigError
from xltrain.hooks import Run
from xltrain.task import Schedule

# These choose a kernel, so they belong to the device that a run is on, not to its checkpoint.
_IMPLEMENTATION = ("fused", "foreach", "capturable")
# Schedulers move these.
_SCHEDULED = ("lr", "momentum", "betas")


def _takes_total(factory: Any) -> bool:
    if {"total_steps", "steps_per_epoch"} & {key for key, value in getattr(factory, "keywords", {}).items() if value}:
        return False
    if getattr(factory, "func", factory) in (schedules.constant, schedules.inverse_sqrt):
        return getattr(factory, "keywords", {}).get("warmup_ratio") is not None
    try:
        return "total_steps" in inspect.signature(factory).parameters
    except (TypeError, ValueError):
        return False


def _lacks_mode(factory: Any) -> bool:
    """Whether it makes a plateau scheduler, and nobody has said which way its metric improves."""
    is_plateau = getattr(factory, "func", factory) is ReduceLROnPlateau
    return is_plateau and getattr(factory, "keywords", {}).get("mode") is None


def _comparable(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.tolist()
    if isinstance(value, tuple):
        return list(value)
    return value


def _hyperparameters(optimizer: Optimizer) -> list[dict[str, Any]]:
    left_out = ("params", "param_names", *_IMPLEMENTATION)
    return [
        {key: _comparable(value) for key, value in group.items() if key not in left_out}
        for group in optimizer.param_groups
    ]


def _without_code(state: dict[str, Any]) -> dict[str, Any]:
    """A scheduler's state, less the functions and other objects in it, which its factory makes again."""
    if "_schedulers" in state:
        state = {**state, "_schedulers": list(map(_without_code, state["_schedulers"]))}
    return {key: value for key, value in state.items() if serialization.is_portable(value)}


def _outline(kind: str, groups: list[dict[str, Any]]) -> str:
    return f"{kind} with groups of {[len(group['params']) for group in groups]} parameters"


class Scheduled:
    """One optimizer and its schedule, if it has one."""

    def __init__(self, optimizer: Optimizer, schedule: Schedule | None, run: Run) -> None:
        self.optimizer = optimizer
        self.interval: str | None = None
        self._run = run
        self._schedule = schedule
        self._data_version: int | None = None
        self._revalidated: dict[int, dict[str, float]] | None = None
        self._configured = _hyperparameters(optimizer)
        self._advances = 0
        self._total: int | None = None
        self._scheduler: Any = None
        if schedule is not None:
            self.interval = schedule.interval
            self._build(schedule)

    def _build(self, schedule: Schedule) -> None:
        if _takes_total(schedule.factory):
            by_epochs = schedule.interval == "epoch" and self._run.max_epochs
            self._total = by_epochs or self._run.total_steps
            if self._total is None:
                raise ConfigError(
                    "The schedule needs the run's total steps, but the length of an epoch is unknown. Set max_steps; "
                    "or max_tokens, over a chain that packs; "
                    "or use epoch=steps epoch.steps=1000 with max_epochs; or epoch=exhaust epoch.count=true, which "
                    "reads the data once to count it."
                )
            self._scheduler = schedule.factory(self.optimizer, total_steps=max(self._total, 1))
        elif _lacks_mode(schedule.factory):
            self._scheduler = schedule.factory(self.optimizer, mode="min")  # Until `check_mode`.
        else:
            self._scheduler = schedule.factory(self.optimizer)
        self._reads_metric = isinstance(self._scheduler, ReduceLROnPlateau) or schedule.monitor is not None
        if self._reads_metric and schedule.interval != "eval":
            raise ConfigError(
                f"A plateau scheduler reads a validation metric, so it cannot advance every {schedule.interval}. "
                'Pass Schedule(factory, interval="eval").'
            )
        # A step can rightly go without an update, which torch would take for calls in the wrong order.
        # The name is private to torch. Should it change, torch would warn of that order, and no more.
        self.optimizer._opt_called = True  # type: ignore[attr-defined]

    @property
    def _monitor(self) -> str:
        return (self._schedule and self._schedule.monitor) or self._run.default_monitor

    def check_mode(self) -> None:
        """Give a plateau scheduler its metric's direction. Call it after the sanity run, which may tell that."""
        if self._schedule is None or not isinstance(self._scheduler, ReduceLROnPlateau):
            return
        factory, user, direction = self._schedule.factory, "The plateau schedule", self._run.direction(self._monitor)
        if _lacks_mode(factory):
            if required(direction, self._monitor, user) != self._scheduler.mode:
                self._scheduler = factory(self.optimizer, mode=direction)
        elif doubt := doubt_about_mode(direction, self._monitor, self._scheduler.mode, user):
            if "mode" not in getattr(factory, "keywords", {}):  # It may be no more than torch's default.
                raise ConfigError(f"{doubt} If it is, pass functools.partial(ReduceLROnPlateau, mode=...).")
            self._run.warn(doubt, f"{user} mode")

    def _forget_other_data(self) -> None:
        scheduler, name = self._scheduler, self._monitor
        if not isinstance(scheduler, ReduceLROnPlateau):
            return
        version, revalidated = self._run.data_version(name), self._run.revalidated(name)
        if version != self._data_version:
            scheduler.best, scheduler.num_bad_epochs = scheduler.mode_worse, 0
        elif revalidated is not None and revalidated != self._revalidated:
            values = [metrics[name] for metrics in revalidated.values() if name in metrics]
            scheduler.best = (min if scheduler.mode == "min" else max)(values, default=scheduler.mode_worse)
        self._data_version, self._revalidated = version, revalidated

    def advance(self) -> None:
        if self._total is not None and self._advances >= self._total:
            return  # The data was longer than it said, and some schedulers raise past their end.
        self._advances += 1
        if self._reads_metric:
            self._forget_other_data()
            self._scheduler.step(self._run.read_metric(self._monitor, "The schedule"))
        else:
            self._scheduler.step()

    def _kind(self) -> list[Any]:
        return [type(self._scheduler).__name__, self.interval]

    def state_dict(self) -> dict[str, Any]:
        names = {id(param): name for name, param in self._run.task.named_parameters()}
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
            "data_version": self._data_version,
            "revalidated": self._revalidated,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        optimizer, saved = self.optimizer, state["optimizer"]
        if len(optimizer.param_groups) == len(state["configured"]):
            self._add_groups(state["added_groups"])
        before = _outline(state["class"], saved["param_groups"])
        now = _outline(type(optimizer).__name__, optimizer.param_groups)
        if before != now:
            raise ConfigError(
                f"The checkpoint's optimizer is {before}, but this run's is {now}. Go back to that optimizer, or use "
                "init in place of resume to take the weights alone."
            )
        self._data_version, self._revalidated = state.get("data_version"), state.get("revalidated")
        changes = self._changes(state)
        if changes:
            self._run.say(f"resume: {'; '.join(changes)}, so the schedule is rebuilt up to this step")
            self._catch_up(state)
        else:
            self._advances = state["advances"]
            if self._scheduler is not None:
                self._scheduler.load_state_dict(state["scheduler"])
        groups = []
        for at, (group, own) in enumerate(zip(saved["param_groups"], optimizer.param_groups, strict=True)):
            if changes:
                # Some optimizers count their steps in their groups, and those counts must carry on.
                carried = {key: group[key] for key in self._unchanged(state, at) if key in group}
                groups.append({**own, **carried, "params": group["params"]})
            else:
                groups.append({**group, **{key: own[key] for key in _IMPLEMENTATION if key in own}})
        optimizer.state.clear()  # Or the device would hold two states for a moment.
        optimizer.load_state_dict({**saved, "param_groups": groups})

    def _add_groups(self, added: list[list[str | None]]) -> None:
        """Add the groups that the earlier run added in mid-run."""
        params = {uncompiled_name(name): param for name, param in self._run.task.named_parameters()}
        for names in added:
            known = [uncompiled_name(name) for name in names if name and uncompiled_name(name) in params]
            self.optimizer.add_param_group({"params": [params[name] for name in known]})

    def _unchanged(self, state: dict[str, Any], group: int) -> list[str]:
        """The keys of a group that are configured as they were, and that no scheduler moves."""
        if group >= min(len(self._configured), len(state["configured"])):
            return []
        before, now = state["configured"][group], self._configured[group]
        moved = _hyperparameters(self.optimizer)[group]
        return [key for key in now if key not in _SCHEDULED and before.get(key) == now[key] == moved[key]]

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
        run = self._run
        for _ in range({"step": run.step, "epoch": run.epoch}.get(self.interval or "", state["advances"])):
            self.advance()
