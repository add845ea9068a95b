"""`Verdict`: the outcome of comparing data between ranks, and the outcomes that several comparisons share."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Verdict:
    engine_shards: bool
    """Whether the engine gives each rank every n-th batch. If not, each rank keeps all that it reads."""
    finding: str = ""
    """What the run prints about it."""
    doubt: str = ""
    """Why samples may repeat. If there is one, the run is refused."""
    remedy: str = 'Set shard="self" if it does divide itself, and shard="split" if it does not.'
    needs_duplicate_check: bool = False
    """Whether the pass must still show that the ranks read different samples."""
    compared_columns: tuple[int, ...] = ()
    """The columns that are alike on all ranks, where a random transform changes the others."""


ENGINE_SHARDS = Verdict(True, "the engine divides the batches among the processes")
_DIFFERS = 'differs between processes, so each reads all of its own (shard="split" if that is not meant)'
SHARDED = Verdict(False, _DIFFERS)
PROBABLY_SHARDED = Verdict(False, _DIFFERS, needs_duplicate_check=True)

# Under shard="split" each rank still loads from its own dataset, so that is no remedy for datasets that differ.
BUILD_ALIKE = (
    "Build it alike on all: give a random_split or a shuffle a seed, as in generator=torch.Generator().manual_seed(0). "
    'If each process is meant to read all of its own, set shard="self".'
)


def unclear(reason: str, remedy: str = Verdict.remedy) -> Verdict:
    """A verdict that refuses the run."""
    return Verdict(False, doubt=reason, remedy=remedy)
