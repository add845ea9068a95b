"""Cuts an endless supply of windows into epochs, and knows when the budget is used up."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from time import monotonic
from typing import Any, Protocol

from xltrain._utils.console import counted
from xltrain.distributed.comm import STOP, TIME_UP, VALIDATE, SyncedFlags
from xltrain.epochs import Exhaust, Policy, Steps, WholePass
from xltrain.errors import ConfigError
from xltrain.settings import Settings, parse_duration


class Supply(Protocol):
    """Windows, pass after pass."""

    batches: int
    """How many of the present pass have been used."""
    steps_ahead: int
    """By how many steps a resume under other settings has moved the pass on, or back, in the present epoch."""

    @property
    def stated_length(self) -> Any:
        """The stated length of the pass, with its `steps`, or None."""

    def next(self) -> Any:
        """A window, with its `count` of batches, `samples` and `tokens`. An empty one says that the pass had ended."""

    def mark_used(self, window: Any) -> bool:
        """Whether `window`, now used, ended its pass."""

    def steps_to_skip(self) -> int:
        """What `steps_ahead` will be once the pass has begun."""

    def has_short_batches_left(self) -> bool:
        """Whether the stated length is true, but takes a few batches more than it says."""


@dataclass(slots=True)
class Epoch:
    """What an epoch has seen so far. `ended_by` stays None until its last step."""

    steps: int = 0
    batches: int = 0
    samples: int = 0
    ended_by: str | None = None


class Controller:
    """The position of a run: steps done, epochs done, and the epoch in progress."""

    def __init__(self, supply: Supply) -> None:
        self.policy: Policy = Exhaust()
        self.max_epochs: int | None = None
        self.max_steps: int | None = None
        self.max_tokens: int | None = None
        self.step = 0
        self.tokens = 0
        self.done: list[Epoch] = []
        self.current: Epoch | None = None
        self._supply = supply

    @property
    def latest(self) -> Epoch:
        """The epoch in progress, or else the one that has just ended."""
        return self.current or next(reversed(self.done), Epoch())

    def spent_budget(self) -> str | None:
        """The name of the budget that allows no further step, if any."""
        if self.max_epochs is not None and len(self.done) >= self.max_epochs:
            return "max_epochs"
        if self.max_steps is not None and self.step >= self.max_steps:
            return "max_steps"
        if self.max_tokens is not None and self.tokens >= self.max_tokens:
            return "max_tokens"
        return None

    def total_steps(self, epoch_steps: int | None, step_tokens: int | None = None) -> int | None:
        """The steps of the whole run, if the budgets, the length of an epoch and the tokens of a step tell."""
        by_epochs = by_tokens = None
        if self.max_tokens is not None and step_tokens is not None:
            by_tokens = self.step + math.ceil(max(self.max_tokens - self.tokens, 0) / step_tokens)
        if self.max_epochs is not None and epoch_steps is not None:
            by_epochs = sum(epoch.steps for epoch in self.done) + max(self.max_epochs - len(self.done), 0) * epoch_steps
            if self.current is not None and not isinstance(self.policy, Steps):
                by_epochs -= self._supply.steps_to_skip()
        return min((total for total in (by_epochs, by_tokens, self.max_steps) if total is not None), default=None)

    def expected_steps(self, last_pass: Any) -> int | None:
        """The steps that the present epoch is likely to have, given the extent of the latest whole pass, if any."""
        if isinstance(self.policy, Steps):
            return self.policy.steps
        extent = self._supply.stated_length
        if isinstance(self.policy, Exhaust):
            extent = last_pass or extent
        return extent and extent.steps

    def open_epoch(self) -> Epoch:
        self.current = Epoch()
        return self.current

    def windows(self, epoch: Epoch) -> Iterator[Any]:
        """The epoch's windows, as far as `max_steps` and `max_tokens` allow. Each must be passed to `complete`."""
        while epoch.ended_by is None and (self.max_steps is None or self.step < self.max_steps):
            if self.max_tokens is not None and self.tokens >= self.max_tokens:
                return
            window = self._supply.next()
            if window.count:
                yield window
            elif isinstance(self.policy, Exhaust) and epoch.steps:
                epoch.ended_by = "exhausted"
            elif epoch.steps and (isinstance(self.policy, WholePass) or self._has_its_length(epoch)):
                epoch.ended_by = "length"

    def complete(self, epoch: Epoch, window: Any) -> None:
        """Count the step that was made from `window`, and see whether it ends the epoch."""
        supply, policy = self._supply, self.policy
        pass_ended = supply.mark_used(window)
        self.step += 1
        self.tokens += window.tokens
        epoch.steps += 1
        epoch.batches += window.count
        epoch.samples += window.samples
        if isinstance(policy, Steps):
            if epoch.steps >= policy.steps:
                epoch.ended_by = "steps"
        elif isinstance(policy, Exhaust) or supply.stated_length is None:
            if pass_ended:
                epoch.ended_by = "exhausted"
        elif isinstance(policy, WholePass):
            # A sampler that has given twice its length is taken for endless.
            if pass_ended or (supply.batches >= 2 * supply.stated_length.batches and self._has_its_length(epoch)):
                epoch.ended_by = "length"
        elif self._has_its_length(epoch) and not supply.has_short_batches_left():
            epoch.ended_by = "length"

    def _has_its_length(self, epoch: Epoch) -> bool:
        if isinstance(self.policy, Steps) or self._supply.stated_length is None:
            return False
        return bool(epoch.steps + self._supply.steps_ahead >= self._supply.stated_length.steps)

    def close_epoch(self, epoch: Epoch) -> None:
        self.done.append(epoch)
        self.current, self._supply.steps_ahead = None, 0

    def history(self) -> list[dict[str, Any]]:
        """Every epoch that made a step, as the summary lists them."""
        epochs = list(self.done)
        if self.current is not None and self.current.steps:
            epochs.append(self.current)
        return [{**asdict(epoch), "ended_by": epoch.ended_by or "stopped"} for epoch in epochs]

    def state_dict(self) -> dict[str, Any]:
        done = [[epoch.steps, epoch.batches, epoch.samples, epoch.ended_by] for epoch in self.done]
        # As text, a long history costs each save next to nothing.
        return {"done": json.dumps(done), "current": self.current and asdict(self.current)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.done = [Epoch(*epoch) for epoch in json.loads(state["done"])]
        self.current = state["current"] and Epoch(**state["current"])
        self.step = sum(epoch["steps"] for epoch in self.history())


class Budget:
    def __init__(self, settings: Settings, controller: Controller, rank: int, flags: SyncedFlags) -> None:
        self._earlier_seconds = 0.0
        self.max_seconds = 0.0
        """The time allowed, on rank 0, whose clock alone counts. Otherwise 0."""
        if settings.max_time and rank == 0:
            self.max_seconds = parse_duration("max_time", settings.max_time)
        controller.max_epochs, controller.max_steps = settings.max_epochs, settings.max_steps
        controller.max_tokens = settings.max_tokens
        self._no_batches = settings.limit_train_batches == 0
        self._controller = controller
        self._flags = flags
        self._began = monotonic()

    def seconds(self) -> float:
        """How long the run has taken, its earlier parts included."""
        return self._earlier_seconds + monotonic() - self._began

    def add_earlier(self, seconds: float) -> None:
        self._earlier_seconds += seconds

    def read_clock(self) -> None:
        if self.max_seconds and self.seconds() >= self.max_seconds:
            self._flags.request(TIME_UP)

    def reason_to_stop(self) -> str | None:
        if self._no_batches:
            return "limit_train_batches"
        if self._flags.active & STOP:
            return "requested"
        spent = self._controller.spent_budget()
        if spent is None and self._flags.active & TIME_UP:
            return "max_time"
        return spent


class ValidationTiming:
    """What `val_check_interval` makes of each step. A duration goes by rank 0's clock."""

    def __init__(self, interval: int | float | str, enabled: bool, rank: int, flags: SyncedFlags) -> None:
        self.enabled = enabled
        self.done_at: int | None = None
        """The step of the latest validation."""
        self._interval = interval
        self._rank = rank
        self._flags = flags
        self._steps = self._epoch_steps = 0
        self._seconds = 0.0
        if isinstance(interval, int):
            self._steps = interval
        elif isinstance(interval, str):
            self._seconds = parse_duration("val_check_interval", interval)
        self._since = monotonic()

    def plan(self, total: int | None, epoch_steps: int | None, no_length: str) -> None:
        """Check the interval against the length of an epoch and of the run."""
        interval = self._interval
        if not self.enabled:
            return
        if total is not None and self._steps > total > 0:
            raise ConfigError(
                f"val_check_interval={interval} is more than the run's {counted(total, 'step')}, so it would never "
                f"validate. Use {total} or less, or 1.0 for the end of each epoch."
            )
        if isinstance(interval, float) and interval < 1:
            if epoch_steps is None:
                raise ConfigError(
                    f"val_check_interval={interval} is a fraction of an epoch, whose length is unknown: {no_length}. "
                    "Give an int, a whole number of steps, such as val_check_interval=100, or use epoch=steps."
                )
            self._epoch_steps = int(round(interval * epoch_steps, 9))
            if epoch_steps and not self._epoch_steps:
                raise ConfigError(
                    f"val_check_interval={interval} of an epoch of {counted(epoch_steps, 'step')} rounds down to none. "
                    "Give a larger fraction, or val_check_interval=1 for every step."
                )

    def is_due(self, step: int, epoch: Epoch) -> bool:
        if not self.enabled or step == self.done_at:
            return False
        if self._steps:
            return step % self._steps == 0
        if self._epoch_steps:
            return epoch.steps % self._epoch_steps == 0
        if not self._seconds:
            return epoch.ended_by is not None
        if self._rank == 0 and monotonic() - self._since >= self._seconds:
            self._since = monotonic()
            self._flags.request(VALIDATE)
        return self._flags.consume(VALIDATE)

    def is_owed(self, step: int) -> bool:
        """Whether a run that ends at `step` has yet to validate its final weights."""
        return self.enabled and step > 0 and step != self.done_at

    def mark_done(self, step: int) -> None:
        self.done_at, self._since = step, monotonic()
