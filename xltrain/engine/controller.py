"""Tracks a fit's position, and tells the loop when an epoch ends, when the run ends, and when to validate."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from time import monotonic
from typing import Any

from xltrain._utils.console import counted
from xltrain.data.feed import Feed
from xltrain.data.micro_batches import MicroBatches
from xltrain.distributed.comm import STOP, TIME_UP, VALIDATE, SyncedFlags
from xltrain.epochs import Exhaust, Length, Policy, Steps, WholePass
from xltrain.errors import ConfigError, Interrupted
from xltrain.hooks import EpochProgress, Run
from xltrain.settings import Settings, parse_duration


@dataclass(slots=True)
class Epoch:
    """An epoch's counts so far, over all processes. `ended_by` stays None until its last step."""

    steps: int = 0
    batches: int = 0
    samples: int = 0
    ended_by: str | None = None


class EpochController:
    """Cuts the feed's endless sequence of steps into epochs by an epoch policy, and enforces the run's budgets."""

    def __init__(self, feed: Feed, settings: Settings, rank: int, flags: SyncedFlags) -> None:
        self.feed = feed
        self.policy: Policy = Exhaust()
        """Set once the run is planned."""
        self.step = 0
        self.tokens = 0
        self.batches_to_skip = 0
        """The global batches that are still to be passed over before the next step."""
        self.done: list[Epoch] = []
        self.current: Epoch | None = None
        self.max_seconds = parse_duration("max_time", settings.max_time) if settings.max_time and rank == 0 else 0.0
        """`max_time` on rank 0, whose clock alone counts. Otherwise 0."""
        self._next, self._read_next = feed.next, feed.read_next
        self._max_epochs = settings.max_epochs
        self._max_steps = settings.max_steps
        self._max_tokens = settings.max_tokens
        self._has_no_batches = settings.limit_train_batches == 0
        self._flags = flags
        self._earlier_seconds = 0.0
        self._started = monotonic()

    def wrap_loading(self, decorator: Callable[[Callable[[], Any]], Callable[[], Any]]) -> None:
        """`Run.wrap_loading`."""
        self._next, self._read_next = decorator(self._next), decorator(self._read_next)

    def open_epoch(self) -> Epoch:
        self.current = Epoch()
        return self.current

    def iterate(self, epoch: Epoch) -> Iterator[MicroBatches]:
        """Yield each step's micro-batches until the epoch or the budget ends. Each must be passed to `count_step`."""
        while self.batches_to_skip and epoch.ended_by is None:
            self._skip_batch(epoch)
        while epoch.ended_by is None and (self._max_steps is None or self.step < self._max_steps):
            if self._max_tokens is not None and self.tokens >= self._max_tokens:
                return
            micro_batches = self._next()
            if micro_batches.count:
                yield micro_batches
            # No micro-batches: the pass had already ended, as a resumed one may have.
            elif epoch.steps:
                self._end_with_pass(epoch)

    def count_step(self, epoch: Epoch, micro_batches: MicroBatches) -> None:
        """Count the step that has trained on `micro_batches`, and set `epoch.ended_by` if it was the last."""
        feed, policy = self.feed, self.policy
        pass_ended = feed.mark_used(micro_batches)
        self.step += 1
        self.tokens += micro_batches.tokens
        epoch.steps += 1
        epoch.batches += micro_batches.count
        epoch.samples += micro_batches.samples
        if isinstance(policy, Steps):
            if epoch.steps >= policy.steps:
                epoch.ended_by = "steps"
            elif pass_ended:
                self._end_with_pass(epoch)
        elif isinstance(policy, Exhaust) or feed.stated_length is None:
            if pass_ended:
                epoch.ended_by = "exhausted"
        elif isinstance(policy, WholePass):
            # A sampler that has given twice its length is taken for endless.
            if pass_ended or (feed.batches >= 2 * feed.stated_length.batches and self._has_stated_length(epoch)):
                epoch.ended_by = "length"
        elif self._has_stated_length(epoch) and not feed.has_short_batches_left():
            epoch.ended_by = "length"

    def read_next(self) -> None:
        """Under `read_ahead=0`, after `count_step`: read the next step's batches, which may turn out to be none."""
        assert self.current is not None
        if self._read_next():
            self._end_with_pass(self.current)

    def close_epoch(self, epoch: Epoch) -> None:
        self.done.append(epoch)
        self.current, self.feed.steps_ahead = None, 0

    def reason_to_stop(self) -> str | None:
        """Why the run may make no further step, as the summary gives it; or None."""
        if self._has_no_batches:
            return "limit_train_batches"
        if self._flags.active & STOP:
            return "requested"
        if self._max_epochs is not None and len(self.done) >= self._max_epochs:
            return "max_epochs"
        if self._max_steps is not None and self.step >= self._max_steps:
            return "max_steps"
        if self._max_tokens is not None and self.tokens >= self._max_tokens:
            return "max_tokens"
        return "max_time" if self._flags.active & TIME_UP else None

    def check_time(self) -> None:
        """Ask all processes to stop if `max_time` has passed."""
        if self.max_seconds and self.seconds() >= self.max_seconds:
            self._flags.request(TIME_UP)

    def seconds(self) -> float:
        """How long the run has taken, including the time before each resume."""
        return self._earlier_seconds + monotonic() - self._started

    def add_earlier_seconds(self, seconds: float) -> None:
        self._earlier_seconds += seconds

    def total_steps(self, steps_per_epoch: int | None, tokens_per_step: int | None) -> int | None:
        """The steps of the whole run, or None if they don't follow from the budgets and these two numbers."""
        by_epochs = by_tokens = None
        if self._max_tokens is not None and tokens_per_step is not None:
            by_tokens = self.step + math.ceil(max(self._max_tokens - self.tokens, 0) / tokens_per_step)
        if self._max_epochs is not None and steps_per_epoch is not None:
            epochs_left = max(self._max_epochs - len(self.done), 0)
            by_epochs = sum(epoch.steps for epoch in self.done) + epochs_left * steps_per_epoch
            if self.current is not None and not isinstance(self.policy, Steps):
                by_epochs -= self.feed.steps_to_skip()
            if not isinstance(self.policy, Steps):
                by_epochs = max(by_epochs - self.batches_to_skip, self.step)
        return min((total for total in (by_epochs, by_tokens, self._max_steps) if total is not None), default=None)

    def progress(self) -> EpochProgress:
        """`Run.epoch_progress`."""
        epoch = self.current or next(reversed(self.done), Epoch())
        return EpochProgress(epoch.steps, epoch.samples, self._expected_steps(), epoch.ended_by)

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

    def _skip_batch(self, epoch: Epoch) -> None:
        """Read one step's micro-batches, and drop them. They count towards the epoch's length, but are no step."""
        feed = self.feed
        micro_batches = feed.next()
        if self._flags.signal:
            raise Interrupted(self._flags.signal)
        if not micro_batches.count:
            self._end_with_pass(epoch)
            return
        self.batches_to_skip -= 1
        feed.steps_ahead += 1
        if feed.pass_over(micro_batches):
            self._end_with_pass(epoch)
        elif type(self.policy) is Length and self._has_stated_length(epoch) and not feed.has_short_batches_left():
            epoch.ended_by = "length"

    def _end_with_pass(self, epoch: Epoch) -> None:
        """A pass has ended. End the epoch too, if the policy says so."""
        if isinstance(self.policy, Steps):
            last = self.feed.length.last_pass
            if self.policy.one_pass and last is not None and last.steps <= epoch.steps:
                epoch.ended_by = epoch.ended_by or "exhausted"
        elif isinstance(self.policy, Exhaust):
            epoch.ended_by = "exhausted"
        elif isinstance(self.policy, WholePass) or self._has_stated_length(epoch):
            epoch.ended_by = "length"

    def _has_stated_length(self, epoch: Epoch) -> bool:
        """Whether the epoch has had as many steps as `len(loader)` says."""
        if isinstance(self.policy, Steps) or self.feed.stated_length is None:
            return False
        return epoch.steps + self.feed.steps_ahead >= self.feed.stated_length.steps

    def _expected_steps(self) -> int | None:
        if isinstance(self.policy, Steps):
            return self.policy.steps
        length = self.feed.stated_length
        if isinstance(self.policy, Exhaust):
            length = self.feed.length.last_pass or length
        return None if length is None else length.steps


class ValidationTiming:
    """Applies `val_check_interval`: a number of steps, a fraction of an epoch, or a duration on rank 0's clock.

    A fraction applies only in the epochs that `check_val_every_n_epoch` picks.
    """

    def __init__(self, settings: Settings, run: Run, flags: SyncedFlags) -> None:
        self.enabled = run.validates
        self.done_at: int | None = None
        """The step of the latest validation."""
        self._interval = interval = settings.val_check_interval
        self._every_n_epochs = settings.check_val_every_n_epoch
        self._run = run
        self._flags = flags
        self._steps = self._steps_in_epoch = 0
        self._seconds = 0.0
        if isinstance(interval, int):
            self._steps = interval
        elif isinstance(interval, str):
            self._seconds = parse_duration("val_check_interval", interval)
        self._since = monotonic()

    def plan(self, total: int | None, epoch_steps: int | None, why_no_length: str) -> None:
        """Convert a fraction of an epoch to steps, and refuse an interval that the run cannot keep."""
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
                    f"val_check_interval={interval} is a fraction of an epoch, whose length is unknown: "
                    f"{why_no_length}. Give an int, a whole number of steps, such as val_check_interval=100, or use "
                    "epoch=steps."
                )
            self._steps_in_epoch = int(round(interval * epoch_steps, 9))
            if epoch_steps and not self._steps_in_epoch:
                raise ConfigError(
                    f"val_check_interval={interval} of an epoch of {counted(epoch_steps, 'step')} rounds down to none. "
                    "Give a larger fraction, or val_check_interval=1 for every step."
                )

    def is_due(self, step: int, epoch: Epoch) -> bool:
        if self._flags.active & VALIDATE:  # `run.request_validation`, or rank 0's clock.
            return self._flags.consume(VALIDATE) and step != self.done_at
        if not self.enabled or step == self.done_at or self._interval is None:
            return False
        if self._steps:
            return step % self._steps == 0
        if (self._run.epoch + 1) % self._every_n_epochs:
            return False
        if self._steps_in_epoch:
            return epoch.steps % self._steps_in_epoch == 0
        if not self._seconds:
            return epoch.ended_by is not None
        if self._run.rank == 0 and monotonic() - self._since >= self._seconds:
            self._since = monotonic()
            self._flags.request(VALIDATE)
        return self._flags.consume(VALIDATE)

    def is_due_at_end(self, step: int) -> bool:
        """Whether a run that ends at `step` has yet to validate its final weights."""
        return self.enabled and self._interval is not None and step > 0 and step != self.done_at

    def mark_done(self, step: int) -> None:
        self.done_at, self._since = step, monotonic()
