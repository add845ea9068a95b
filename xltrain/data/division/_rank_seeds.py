"""Which global generators a stream that divides itself among the ranks gets seeded by rank.

Augmentations should differ between ranks, but a shuffle that comes before `[rank::world]` must not. So a generator is
seeded by rank only once a probe has shown that other draws from it leave the stream's samples and their order alone.
One that decides both the order and the augmentations can be neither alike nor different, and the run is refused.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial

from xltrain._utils import random_state
from xltrain.data.division._probes import Probe, Prober, is_augmented, same_samples
from xltrain.distributed.comm import Communicator

_TORCH = 0
"""The generator from which a DataLoader seeds all those of its workers."""
_NAMES = "torch's", "random's", "NumPy's"


@dataclass
class RankHistory:
    """What a feed has found out about its data on several ranks. It outlasts readers; checkpoints keep its seeding."""

    generators: Sequence[int] | None = None
    """The global generators that are seeded by rank, by their place in an RNG state; None until that is decided."""
    from_batch: int = 0
    """How many batches of a pass come before that."""
    late: Sequence[int] = ()
    """The pass that had begun when it was decided, and the batch from which it holds there."""
    watched: bool = False
    """Whether a whole pass has been watched for repeats."""

    def first_batch(self, pass_index: int) -> int:
        return self.late[1] if self.late and self.late[0] == pass_index else self.from_batch


@dataclass(frozen=True)
class Choice:
    generators: Sequence[int] = ()
    from_batch: int = 0
    shared: Sequence[int] = ()
    """The generators that augment samples, yet must stay alike on all ranks."""

    def refusal(self, name: str) -> str:
        owners = " or ".join(_NAMES[generator] for generator in self.shared)
        return (
            f"The {name} data divides itself among the processes, and {owners} global generator decides the order of "
            "its samples and seems to augment them too. Seeded alike, it gives all processes the same augmentations; "
            "seeded by rank, it may repeat or lose samples. Give the shuffle a generator of its own, such as "
            "random.Random(epoch), or begin the stream with xltrain.data.source(..., shuffle=True). In the workers of "
            "a DataLoader that the data wraps, all global generators follow from torch's."
        )


def choose(prober: Prober, base: Probe, drawn: list[int], comm: Communicator, may_wait: bool) -> Choice:
    """Which generators can be seeded by rank, and from which batch. All ranks call it together.

    `drawn` are those that the stream goes on drawing from. Workers that it starts draw by way of torch's.
    """

    @cache
    def reseeded(generator: int, at: int) -> Probe | None:
        return prober.read(partial(random_state.seed_some, [generator], random_state.derive("probe")), at)

    def is_harmless(generator: int, at: int) -> bool:
        return all(comm.all_gather(same_samples(base, reseeded(generator, at))))

    def differs(generator: int, batches: int) -> bool:
        return len({*comm.all_gather(base.generators[: batches + 1][-1][generator])}) == comm.world_size

    def seeds_itself(generator: int) -> bool:
        other = reseeded(generator, 0)
        states = [each.generators[:2][-1][generator] for each in (base, other) if each is not None]
        return any(comm.all_gather(len(states) == 2 and states[0] == states[1]))

    chosen, rest = [], []
    for generator in sorted({*drawn, _TORCH} if any(comm.all_gather(base.has_workers)) else drawn):
        overruled = seeds_itself(generator)
        if not overruled and is_harmless(generator, 0):
            chosen.append(generator)
        elif not differs(generator, int(overruled)):  # Otherwise the user has seeded it by rank.
            rest.append(generator)
    if not rest:
        return Choice(chosen)
    again = prober.read()
    if all(comm.all_gather(again is not None and again.batches != base.batches and not same_samples(base, again))):
        # Its order comes from an unseeded generator, which ranks cannot be sharing.
        return Choice(drawn, 1) if may_wait else Choice(chosen)
    # It shuffles as it begins. It may do so again for each file or round, unless the whole pass shows otherwise.
    may_wait = may_wait and all(comm.all_gather(base.ended and not base.has_workers))
    later = [generator for generator in rest if may_wait and is_harmless(generator, 1)]
    # What changes from one reading to the next, with no other seed, says nothing of these generators.
    suspects = [] if any(comm.all_gather(is_augmented(base, again))) else [each for each in rest if each not in later]
    by_ids = set(suspects).issuperset(drawn)  # A sample that is moved meets other draws of any other generator.
    shared = [
        generator
        for generator in suspects
        if any(comm.all_gather(any(is_augmented(base, reseeded(generator, at), by_ids) for at in (0, 1))))
    ]
    return Choice(chosen + later, int(bool(later)), shared)
