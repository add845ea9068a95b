"""Counts and logs the records that `on_error="skip"` passes over, and stops the run if they are too many."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from xltrain._utils.console import logger
from xltrain.data.stages._notes import Notes
from xltrain.errors import DataError

_PLACES_LOGGED = 5
_FEWEST_RECORDS = 1000
"""Until a reader's files end, the share is taken of at least so many records, as the first may be the bad ones."""
_ALWAYS_ALLOWED = 10
"""So many bad records are not too many at the end of a few short files."""


@dataclass(frozen=True)
class Skipping:
    """The setting of one `records`. Its counts are saved under `name`."""

    name: str
    max_share: float


class Origin(NamedTuple):
    """The record that an item was made from: its file and line, and whether it may be skipped."""

    place: str
    skipping: Skipping | None


class Tally:
    """What one reader has read and skipped of one `records`, in this pass."""

    def __init__(self, skipping: Skipping, notes: Notes) -> None:
        self._name, self._max_share, self._written = skipping.name, skipping.max_share, notes.written
        self._read, self._bad = notes.saved.get(self._name, (0, 0))
        self._logged = self._bad
        self._latest = ""

    def read(self, read: Callable[..., Iterator[Any]], *arguments: Any) -> Iterator[Any]:
        """What a format's `read` gives for these arguments, without the bad records."""
        for entry in read(*arguments, self._skip_unread):
            self._read += 1
            self._written[self._name] = self._read, self._bad
            yield entry

    def skip(self, error: DataError) -> None:
        """Pass over a record that has been counted as read."""
        self._bad += 1
        self._written[self._name] = self._read, self._bad
        self._latest = f" The latest: {error}"
        if self._bad > self._max_share * max(self._read, _FEWEST_RECORDS):
            raise self._too_many() from error
        if self._bad <= _PLACES_LOGGED or self._bad >= 2 * self._logged:
            self._log()

    def finish(self) -> None:
        """Call it where the reader's files end."""
        if self._bad > max(self._max_share * self._read, _ALWAYS_ALLOWED):
            raise self._too_many()
        if self._bad > self._logged:
            self._log()

    def _skip_unread(self, error: DataError) -> None:
        self._read += 1
        self.skip(error)

    def _log(self) -> None:
        self._logged = self._bad
        logger.info("Skipped %d of the %d records that this reader has read.%s", self._bad, self._read, self._latest)

    def _too_many(self) -> DataError:
        return DataError(
            f"{self._bad} of the {self._read} records that this reader has read are bad, which is more than "
            f"max_bad_share={self._max_share:g}. Mend the data or the function, or raise that share.{self._latest}"
        )


class Skips:
    """One reader's tallies. They are saved with its position, so a resumed run stops where the unbroken one would."""

    def __init__(self) -> None:
        self._notes = Notes({})
        self._tallies: dict[Skipping, Tally] = {}

    def keep_in(self, notes: Notes) -> None:
        self._notes = notes

    def tally(self, skipping: Skipping) -> Tally:
        if skipping not in self._tallies:
            self._tallies[skipping] = Tally(skipping, self._notes)
        return self._tallies[skipping]
