"""Which global generators a stream that divides itself among the ranks gets seeded by rank.

Augmentations should differ between ranks, but a shuffle that comes before `[rank::world]` must not. So a generator is
seeded by rank only once a probe has shown that other draws from it leave the stream's samples and their order alone.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from xltrain import _randomness
from xltrain._peers import Peers
from xltrain.data.division._probes import Probe, Prober, same_samples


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


def choose(prober: Prober, base: Probe, drawn: list[int], peers: Peers, may_wait: bool) -> tuple[list[int], int]:
    """Those of the `drawn` generators that can be seeded by rank, and from which batch. All ranks call it together."""

    def is_harmless(generator: int, at: int) -> bool:
        reseed = partial(_randomness.seed_some, [generator], _randomness.derive("probe"))
        return all(peers.gather(same_samples(base, prober.read(reseed, at))))

    chosen = [generator for generator in drawn if is_harmless(generator, 0)]
    rest = [generator for generator in drawn if generator not in chosen]
    if not (rest and may_wait):
        return chosen, 0
    again = prober.read()
    if all(peers.gather(again is not None and again.batches != base.batches and not same_samples(base, again))):
        return drawn, 1  # Its order comes from an unseeded generator, which ranks cannot be sharing.
    # It shuffles as it begins. It may do so again for each file or round, unless the whole pass shows otherwise.
    later = [generator for generator in rest if is_harmless(generator, 1)] if all(peers.gather(base.ended)) else []
    return chosen + later, int(bool(later))
