"""Keeps users' metrics off the names that the engine and the record use."""

from __future__ import annotations

from collections.abc import Callable

from xltrain.errors import ConfigError
from xltrain.storage.records import MetricsFile

TIMINGS = ("perf/samples_per_second", "perf/data_wait_share", "perf/peak_memory_mb", "perf/compiles")
REPLAYED_SHARE = "perf/replayed_share"
EPOCH_SIZES = ("epoch/steps", "epoch/samples", "epoch/number")


def check(name: object) -> None:
    if not isinstance(name, str):
        raise ConfigError(
            f"A metric is named {name!r}, which is of type {type(name).__name__}, but names must be strings. "
            f"Use {str(name)!r}."
        )


class Names:
    """The names that are taken in one run."""

    def __init__(self, warn: Callable[[str, str], None]) -> None:
        self.taken = {*MetricsFile.OWN_KEYS, *TIMINGS, REPLAYED_SHARE, *EPOCH_SIZES}
        self._warn = warn

    def free(self, name: str) -> str:
        """The name that a user's metric is logged under."""
        if name in self.taken:
            return self.apart(name)
        return name

    def apart(self, name: str) -> str:
        """Another name for a user's metric, whose own the engine is using."""
        self._warn(
            f"name {name}",
            f"xltrain logs {name} itself, so your metric of that name is logged as {name}_user. Give it another name.",
        )
        return f"{name}_user"
