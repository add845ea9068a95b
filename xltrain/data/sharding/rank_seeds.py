"""Chooses which global RNGs are seeded by rank, for a stream that shards itself among the ranks.

Augmentations should differ between ranks, but a shuffle that comes before `[rank::world]` must not. So an RNG is seeded
by rank only once a probe has shown that another seed for it leaves the stream's samples and their order alone. One that
decides both the order and the augmentations can be neither alike nor different, and the run is refused.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from xltrain._utils.random_state import TORCH_RNG
from xltrain.data.sharding.stream_probe import StreamProbe, StreamProber, is_augmented, same_samples
from xltrain.distributed.comm import Communicator

_RNG_OWNERS = "torch's", "random's", "NumPy's"


@dataclass
class RankSeeding:
    """How a feed's stream is seeded by rank. It is decided once in a run, and checkpoints keep it."""

    rngs: Sequence[int] | None = None
    """The global RNGs that are seeded by rank; None until that is decided."""
    from_batch: int = 0
    """How many batches of a pass are read before that."""
    late_start: Sequence[int] = ()
    """For a stream that could not begin again: that pass's index, and its first batch under the seeds by rank."""
    reseeds_hidden_workers: bool = True
    """Whether `hidden_seeds.py` may reseed workers. A resumed run that began without that keeps its batches."""

    def first_batch(self, pass_index: int) -> int:
        """The first batch of that pass to be read under the seeds by rank."""
        return self.late_start[1] if self.late_start and self.late_start[0] == pass_index else self.from_batch

    def adopt(self, choice: SeedChoice) -> None:
        self.rngs, self.from_batch = choice.rngs, choice.from_batch

    def state_dict(self) -> dict[str, Any]:
        return {
            "rank_seeds": [self.rngs, self.from_batch, self.late_start],
            "seeds_hidden_workers": self.reseeds_hidden_workers,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # Runs of earlier releases seeded all ranks alike, and go on so.
        self.rngs, self.from_batch, self.late_start = state.get("rank_seeds", ([], 0, []))
        self.reseeds_hidden_workers = state.get("seeds_hidden_workers", False)


@dataclass(frozen=True)
class SeedChoice:
    """Which RNGs can be seeded by rank, and from which batch of a pass."""

    rngs: Sequence[int] = field(default_factory=list)
    from_batch: int = 0
    conflicting: Sequence[int] = ()
    """The RNGs that augment samples, yet must stay alike on all ranks."""

    def refusal(self, name: str) -> str:
        owners = " or ".join(_RNG_OWNERS[rng] for rng in self.conflicting)
        return (
            f"The {name} data divides itself among the processes, and {owners} global generator decides the order of "
            "its samples and seems to augment them too. Seeded alike, it gives all processes the same augmentations; "
            "seeded by rank, it may repeat or lose samples. Give the shuffle a generator of its own, such as "
            "random.Random(epoch), or begin the stream with xltrain.data.source(..., shuffle=True). If the data wraps "
            "a DataLoader, whose workers all take their seeds from torch's generator, pass that DataLoader itself."
        )


def choose_rank_seeds(
    prober: StreamProber, base: StreamProbe | None, used_rngs: list[int], group: Communicator, may_seed_late: bool
) -> SeedChoice:
    """Try another seed for each RNG that the stream uses, and compare the reading with `base`. A collective.

    With `may_seed_late`, seeding may begin after the first batch, which lets a stream shuffle as it begins.
    """
    if not all(group.all_gather(base is not None)) or base is None:
        return SeedChoice()
    trials = _ReseedTrials(prober, base, group)
    # A DataLoader seeds all the RNGs of its workers from torch's.
    candidates = sorted({*used_rngs, TORCH_RNG} if any(group.all_gather(base.starts_workers)) else used_rngs)
    chosen, rest = [], []
    for rng in candidates:
        seeds_itself = trials.stream_seeds(rng)
        if not seeds_itself and trials.keeps_samples(rng, at=0):
            chosen.append(rng)
        elif not trials.differs_by_rank(rng, after_batches=int(seeds_itself)):  # Else the user has seeded it by rank.
            rest.append(rng)
    if not rest:
        return SeedChoice(chosen)
    again = prober.read()
    if all(group.all_gather(again is not None and again.batches != base.batches and not same_samples(base, again))):
        # Its order comes from an unseeded RNG, which ranks cannot be sharing.
        return SeedChoice(used_rngs, 1) if may_seed_late else SeedChoice(chosen)
    # It shuffles as it begins. It may do so again for each file or round, unless the whole pass shows otherwise.
    may_seed_late = may_seed_late and all(group.all_gather(base.ended and not base.starts_workers))
    late = [rng for rng in rest if may_seed_late and trials.keeps_samples(rng, at=1)]
    conflicting = trials.augmenting([rng for rng in rest if rng not in late], used_rngs, again)
    return SeedChoice(chosen + late, int(bool(late)), conflicting)


def choose_rank_seeds_unread(prober: StreamProber, group: Communicator, may_seed_late: bool) -> SeedChoice:
    """As `choose_rank_seeds`, for a stream that cannot begin again, and so has not been read or judged yet."""
    heads = [each for each in group.all_gather(prober.read(max_batches=2)) if each is not None]
    if len(heads) < group.world_size:
        return SeedChoice()
    used_rngs = sorted({rng for head in heads for rng in head.used_rngs})
    base = prober.read() if used_rngs or any(head.starts_workers for head in heads) else None
    by_rank = group.all_gather(base and base.batches)
    if by_rank.count(by_rank[0]) == len(by_rank):  # It uses no RNG, or is the same on all ranks and must stay so.
        return SeedChoice()
    return choose_rank_seeds(prober, base, used_rngs, group, may_seed_late)


def augments_alike(prober: StreamProber, group: Communicator) -> bool:
    """Whether a loader whose workers get the same seeds on all ranks augments its samples with them. A collective."""
    heads = group.all_gather(prober.read(max_batches=2))
    used_rngs = sorted({rng for head in heads if head is not None for rng in head.used_rngs})
    base = prober.read() if used_rngs else None
    if not all(group.all_gather(base is not None)) or base is None:
        return False
    trials = _ReseedTrials(prober, base, group)
    alike = [rng for rng in used_rngs if not trials.differs_by_rank(rng, after_batches=int(trials.stream_seeds(rng)))]
    return bool(alike and trials.augmenting(alike, used_rngs, prober.read()))


class _ReseedTrials:
    """Compares a `base` reading with ones in which a single RNG is reseeded. Every method is a collective."""

    def __init__(self, prober: StreamProber, base: StreamProbe, group: Communicator) -> None:
        self._base = base
        self._group = group
        self._reseeded = cache(prober.read)

    def keeps_samples(self, rng: int, at: int) -> bool:
        """Whether another seed from batch `at` on leaves the samples and their order alone, on all ranks."""
        return all(self._group.all_gather(same_samples(self._base, self._reseeded(rng, at))))

    def stream_seeds(self, rng: int) -> bool:
        """Whether the stream seeds this RNG itself as it begins, which overrules any earlier seed."""
        states = [each.rng_states[:2][-1][rng] for each in (self._base, self._reseeded(rng, 0)) if each is not None]
        return any(self._group.all_gather(len(states) == 2 and states[0] == states[1]))

    def differs_by_rank(self, rng: int, after_batches: int) -> bool:
        state = self._base.rng_states[: after_batches + 1][-1][rng]
        return len(set(self._group.all_gather(state))) == self._group.world_size

    def augmenting(self, rngs: list[int], used_rngs: list[int], again: StreamProbe | None) -> list[int]:
        """Those of `rngs` that change the values of samples. `again` is a second reading with no other seed."""
        if any(self._group.all_gather(is_augmented(self._base, again))):
            return []  # What changes from one reading to the next says nothing of these RNGs.
        by_ids = set(rngs).issuperset(used_rngs)  # A sample that is moved meets other draws of any other RNG.

        def augments(rng: int) -> bool:
            return any(is_augmented(self._base, self._reseeded(rng, at), by_ids) for at in (0, 1))

        return [rng for rng in rngs if any(self._group.all_gather(augments(rng)))]
