"""What comparing the processes' data comes to."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Verdict:
    """Unless the engine divides the data, each process keeps all that it reads."""

    by_engine: bool
    finding: str = ""
    """What the run says about it."""
    doubt: str = ""
    """Why samples may repeat, for a warning."""
    watch: bool = False
    """Whether the pass must still show that the processes read different samples."""


DEALT = Verdict(True, "the engine deals the batches to the processes")
_OWN = 'differs between processes, so each reads all of its own (shard="split" if that is not meant)'
PARTS = Verdict(False, _OWN)
LIKELY_PARTS = Verdict(False, _OWN, watch=True)


def doubtful(reason: str) -> Verdict:
    return Verdict(False, doubt=reason)
