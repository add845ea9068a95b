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
    """Why samples may repeat, for a refusal."""
    watch: bool = False
    """Whether the pass must still show that the processes read different samples."""
    compared: tuple[int, ...] = ()
    """The columns that are alike on all processes, where a random transform changes the others."""
    remedy: str = 'Set shard="self" if it does divide itself, and shard="split" if it does not.'


DEALT = Verdict(True, "the engine deals the batches to the processes")
_OWN = 'differs between processes, so each reads all of its own (shard="split" if that is not meant)'
PARTS = Verdict(False, _OWN)
LIKELY_PARTS = Verdict(False, _OWN, watch=True)


# Under shard="split" each process still loads from its own dataset, so that is no remedy for datasets that differ.
BUILD_ALIKE = (
    "Build it alike on all: give a random_split or a shuffle a seed, as in generator=torch.Generator().manual_seed(0). "
    'If each process is meant to read all of its own, set shard="self".'
)


def doubtful(reason: str, remedy: str = Verdict.remedy) -> Verdict:
    return Verdict(False, doubt=reason, remedy=remedy)
