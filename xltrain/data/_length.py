"""How long a pass should be, where a limit cuts it, and the warnings for a pass that turns out otherwise."""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass

from xltrain._utils.console import counted
from xltrain.data._context import Context
from xltrain.data.readers._base import Reader
from xltrain.errors import ConfigError
from xltrain.settings import Limit

_ENDLESS_BATCHES = 10_000


@dataclass(frozen=True)
class PassLength:
    """The length of a pass, over all processes."""

    batches: int
    steps: int


class LengthTracker:
    """The lengths of one feed's passes, whose windows hold up to `window` batches of each process."""

    def __init__(self, name: str, context: Context, window: int, limit: Limit, limit_name: str) -> None:
        self.stated: PassLength | None = None
        """What the data says of the present pass, within the limit."""
        self.last_pass: PassLength | None = None
        self.stop: int | None = None
        """The batch at which the limit cuts the reader short."""
        self.slack = 0
        """How many batches more than a true length a pass can have."""
        self.alarm = sys.maxsize
        """The number of batches at which the pass seems endless."""
        self.endless_advice: str | None = None
        """What to advise if a pass seems to have no end; None if that would be no problem."""
        self._workers_drop = False
        self._name = name
        self._context = context
        self._window = window
        self._limit = limit
        self._limit_name = limit_name

    def measure(self, reader: Reader) -> None:
        """Take the length of the coming pass, on all processes together."""
        comm, length = self._context.comm, reader.length()
        takers = comm.world_size if reader.by_engine else 1
        self.stop = self._cut(reader, length, takers)
        self.slack = reader.slack * comm.world_size // takers
        self._workers_drop = reader.workers_drop
        own = length if length is None or self.stop is None else min(length, self.stop)
        views = comm.all_gather((own, length))[: 1 if reader.by_engine else None]
        counts = [count for count, _ in views if count is not None]
        if len(counts) < len(views):
            self.stated = None
        else:
            if isinstance(self._limit, float) and not any(counts):
                self._refuse_rounding_to_none(max(whole or 0 for _, whole in views))
            self.stated = PassLength(sum(counts), math.ceil(max(counts) / (takers * self._window)))
        known = max((each.batches for each in (self.stated, self.last_pass) if each is not None), default=0)
        watched = self.endless_advice is not None and self.stop is None
        self.alarm = (2 * known or _ENDLESS_BATCHES) if watched else sys.maxsize

    def finish(self, found: PassLength) -> None:
        """Note the length of a pass that has ended."""
        self.last_pass = found
        if self.stated is not None and not 0 <= found.batches - self.stated.batches <= self.slack:
            cut = self.stop is not None and found.batches > self.stated.batches
            self._warn_false_length(self.stated, f"{'at least ' if cut else ''}{found.batches:,}")

    def warn_if_longer(self, batches: int) -> None:
        """For a run that ends after `batches` of a pass: warn if the pass has outgrown its length."""
        if self.stated is not None and batches >= self.stated.batches + self.slack:
            self._warn_false_length(self.stated, f"more than {batches:,}")

    def warn_endless(self, batches: int) -> None:
        self.alarm = sys.maxsize
        known = self.last_pass or self.stated
        expected = f", where {known.batches:,} were expected" if known else ""
        self._context.console.warn(
            f"{self._name} endless",
            f"The {self._name} data has given {counted(batches, 'batch')} in this pass{expected}, and may be "
            f"endless. {self.endless_advice}",
        )

    def _cut(self, reader: Reader, length: int | None, takers: int) -> int | None:
        if not isinstance(self._limit, float):
            return None if self._limit is None else min(self._limit * takers, sys.maxsize)
        if length is None:
            raise ConfigError(
                f"{self._limit_name}={self._limit} is a fraction of the {self._name} data's length, but "
                f"{reader.no_length}. Give a whole number of batches, such as {self._limit_name}=100."
            )
        return math.floor(round(length * self._limit, 9))

    def _refuse_rounding_to_none(self, length: int) -> None:
        if length:  # Data that is empty anyway gets its own error.
            raise ConfigError(
                f"{self._limit_name}={self._limit} of {counted(length, 'batch')} rounds down to none. "
                f"Give a larger fraction, {self._limit_name}=1 for one batch, or 0 to turn the stage off."
            )

    def _warn_false_length(self, stated: PassLength, actual: str) -> None:
        advice = "Nothing is dropped. Correct its __len__ or remove it."
        if self._workers_drop:
            advice = (
                "With drop_last=True, each worker drops its own last samples. Use drop_last=False, or correct its "
                "__len__ or remove it."
            )
        self._context.console.warn(
            f"{self._name} length",
            f"The {self._name} data says that it has {counted(stated.batches, 'batch')}, but it has {actual}. {advice}",
        )
