"""`records(on_error="skip")`: counts and logs the records that are skipped, and stops the run if they are too many."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from xltrain._utils.console import logger
from xltrain.errors import DataError

T = TypeVar("T")

_ALWAYS_LOGGED = 5
"""After that many, a skipped record is logged only when the count has doubled."""
_MIN_RECORDS = 1000
"""Until a reader's files end, the share is taken of at least so many records, as the first may be the bad ones."""
_ALWAYS_ALLOWED = 10
"""So many bad records are not too many at the end of a few short files."""


@dataclass(frozen=True)
class SkipPolicy:
    """The settings of one `records(on_error="skip")`. Its counts are saved in the position under `name`."""

    name: str
    max_bad_share: float


class RecordOrigin(NamedTuple):
    """The record that an item was made from: its file and line as text, and a policy if it may be skipped."""

    location: str
    skip_policy: SkipPolicy | None


class SkipCounter:
    """How many records a reader has read and skipped in this pass, for one call of `records`.

    It starts from the counts in `saved`, and writes new ones to `updates`: the two parts of a `StageState`.
    """

    def __init__(self, policy: SkipPolicy, saved: dict[Any, Any], updates: dict[Any, Any]) -> None:
        self._name, self._max_share, self._updates = policy.name, policy.max_bad_share, updates
        self._read, self._bad = saved.get(self._name, (0, 0))
        self._logged = self._bad
        self._latest = ""

    def begin_at(self, read: int) -> None:
        """Count the records that a resumed reader had read before, if they were not counted, as under "raise"."""
        self._read = self._read or read

    def counting(self, entries: Iterator[T]) -> Iterator[T]:
        """Count the good records of a file as they pass."""
        for entry in entries:
            self._read += 1
            self._updates[self._name] = self._read, self._bad
            yield entry

    def skip_unparsed(self, error: DataError) -> None:
        """Skip a record that could not be parsed, and so has not been counted."""
        self._read += 1
        self.skip(error)

    def skip(self, error: DataError) -> None:
        """Skip a record that has been counted as read, or raise if it is one too many."""
        self._bad += 1
        self._updates[self._name] = self._read, self._bad
        self._latest = f" The latest: {error}"
        if self._bad > self._max_share * max(self._read, _MIN_RECORDS):
            raise self._too_many() from error
        if self._bad <= _ALWAYS_LOGGED or self._bad >= 2 * self._logged:
            self._log()

    def finish(self) -> None:
        """Check and log the final count, once the reader's files have ended."""
        if self._bad > max(self._max_share * self._read, _ALWAYS_ALLOWED):
            raise self._too_many()
        if self._bad > self._logged:
            self._log()

    def _log(self) -> None:
        self._logged = self._bad
        logger.info("Skipped %d of the %d records that this reader has read.%s", self._bad, self._read, self._latest)

    def _too_many(self) -> DataError:
        return DataError(
            f"{self._bad} of the {self._read} records that this reader has read are bad, which is more than "
            f"max_bad_share={self._max_share:g}. Mend the data or the function, or raise that share.{self._latest}"
        )


class SkipCounters:
    """One reader's counters, one for each policy. A `records` shares its counter with the functions after it."""

    def __init__(self) -> None:
        self._counters: dict[SkipPolicy, SkipCounter] = {}
        self._saved: dict[Any, Any] = {}
        self._updates: dict[Any, Any] = {}

    def attach(self, saved: dict[Any, Any], updates: dict[Any, Any]) -> None:
        """Keep the counts in the last stage's state, so that a resumed run stops where an uninterrupted one would."""
        self._saved, self._updates = saved, updates

    def __getitem__(self, policy: SkipPolicy) -> SkipCounter:
        if policy not in self._counters:
            self._counters[policy] = SkipCounter(policy, self._saved, self._updates)
        return self._counters[policy]
