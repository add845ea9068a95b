"""One step's batches, and what the processes tell each other about them."""

from __future__ import annotations

from typing import Any

from xltrain._utils.batch_size import size_of
from xltrain._utils.batches import Collated
from xltrain._utils.console import counted
from xltrain._utils.digests import signature
from xltrain.data.readers._base import Reader
from xltrain.errors import DataError, PeerError


class MicroBatches:
    """One step's batches on this process. Once it is agreed on, its counts are over all processes."""

    __slots__ = ("_collect", "batches", "count", "error", "first_index", "same_shapes", "samples", "sizes", "tokens")

    def __init__(self, batches: list[Any], error: BaseException | None = None) -> None:
        self.sizes = sizes = list(map(size_of, batches))
        for batch in batches:
            if type(batch) is Collated:
                batches = [each.batch if type(each) is Collated else each for each in batches]
                break
        self.batches = batches
        self.count = len(batches)
        self.samples = sum(filter(None, sizes))
        self.tokens = 0
        self.same_shapes = True
        """Whether all processes have as many batches, alike but for their tensors' values. Compared only on request."""
        self.first_index = 0
        self.error = error

    def post(self, reader: Reader) -> None:
        """Start telling the other processes of this window. The requests of this one travel with it."""
        context = reader.context
        shapes = hash(tuple(map(signature, self.batches))) if context.compare_shapes else 0
        counts = [self.count, self.samples, self.tokens, self.error is not None, reader.check, shapes]
        self._collect = context.comm.all_gather_async(context.flags.take_pending() + counts)

    def agree(self, reader: Reader, batches_before: int) -> None:
        """Take in what the other processes have posted."""
        rows = self._collect()
        reader.context.flags.merge(rows)
        counts, samples, tokens, failed, checks, shapes = list(zip(*rows, strict=True))[2:]
        self.count, self.samples, self.same_shapes = sum(counts), sum(samples), len(set(shapes)) == 1
        self.tokens = sum(tokens)
        if self.error is not None:
            return
        if any(failed):
            self.error = PeerError(
                f"Rank {failed.index(1)} failed while reading the {reader.name} data, so rank "
                f"{reader.context.comm.rank} stops too. See that rank's error."
            )
        elif len(set(checks)) > 1:
            self.error = DataError(
                f"The {reader.name} data began alike on all processes, so each kept its turn of the batches, but after "
                f'{counted(batches_before, "batch")} it differs between them. Set shard="self" if it divides itself '
                'among the processes, and shard="split" if not.'
            )
