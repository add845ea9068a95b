"""The micro-batches of one optimizer step, and their counts of batches, samples and tokens over all ranks."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate

from xltrain._utils.batch_size import size_of
from xltrain._utils.batches import SizedBatch
from xltrain._utils.console import counted
from xltrain._utils.digests import digest, signature
from xltrain._utils.tree import branches, map_leaves
from xltrain.data.loader_copy import is_torchdata, overrides_iter
from xltrain.data.readers.batch_indices import is_plain_batch_sampler
from xltrain.data.readers.reader import Reader
from xltrain.data.stages.packing import Packed
from xltrain.data.stages.padding import Padded
from xltrain.data.stages.stream import last_stage
from xltrain.errors import ConfigError, DataError, PeerError

_TOKEN_FIELDS = ("num_tokens", "attention_mask")
_TYPES_WITHOUT_FIELDS = (list, tuple, torch.Tensor)


class MicroBatches:
    """This rank's `batches` for one step, and their `sizes` in samples.

    After `finish_sync`, `count`, `samples` and `tokens` are sums over the data-parallel group. A `count` of 0 means
    that the pass has ended on all of its ranks.
    """

    __slots__ = (
        "_pending",
        "batches",
        "count",
        "counts",
        "error",
        "first_index",
        "same_shapes",
        "samples",
        "sizes",
        "tokens",
    )

    def __init__(self, batches: list[Any], error: BaseException | None = None) -> None:
        self.sizes = sizes = list(map(size_of, batches))
        for batch in batches:
            if type(batch) is SizedBatch:
                batches = [each.batch if type(each) is SizedBatch else each for each in batches]
                break
        self.batches = batches
        self.count = len(batches)
        self.counts: Sequence[int] = (self.count,)
        """After `finish_sync`, each rank's number of batches."""
        self.samples = sum(filter(None, sizes))
        self.tokens = 0
        self.same_shapes = True
        """Whether all ranks have as many batches, joinable and alike but for their tensors' values. Only on request."""
        self.first_index = 0
        """The index of the first batch in its pass. Only `Feed.one_pass` sets it."""
        self.error = error
        """What reading them raised. It is raised when their step is due, so that the steps before it count."""

    def start_sync(self, reader: Reader, compare_shapes: bool) -> None:
        """Have the counts all-gathered during the coming step. This rank's pending flags travel with them."""
        context = reader.context
        shapes = 0
        if compare_shapes and all(_is_joinable(batch, reader) for batch in self.batches):
            shapes = hash(tuple(map(signature, self.batches)))
        counts = [self.error is not None, self.count, self.samples, self.tokens, reader.checksum, shapes]
        contents = [] if context.group is context.world else [hash(tuple(map(digest, self.batches)))]
        self._pending = context.world.all_gather_with_step(context.flags.take_pending() + contents + counts)

    def finish_sync(self, reader: Reader, batches_before: int) -> None:
        """Wait for that all-gather, and sum the counts. If any rank has failed, all get an `error`."""
        rows = self._pending()
        reader.context.flags.merge(rows)
        columns = list(zip(*rows, strict=True))
        failed, unlike_first = columns[-6], []
        if (tensor := len(rows) // reader.group.world_size) > 1:  # So many neighbours share their batches.
            unlike_first = [
                rank for rank, content in enumerate(columns[-7]) if content != rows[rank - rank % tensor][-7]
            ]
            columns = [column[::tensor] for column in columns]
        counts, samples, tokens, checksums, shapes = columns[-5:]
        self.count, self.samples, self.tokens = sum(counts), sum(samples), sum(tokens)
        self.counts = counts
        self.same_shapes = len(set(shapes)) == 1 and shapes[0] != 0
        if self.error is not None:
            return
        if any(failed):
            self.error = PeerError(
                f"Rank {failed.index(1)} failed while reading the {reader.name} data, so rank "
                f"{reader.context.world.rank} stops too. See that rank's error."
            )
        elif unlike_first:
            rank = unlike_first[0]
            self.error = DataError(
                f"Ranks {rank - rank % tensor} and {rank} split the same layers under parallel.tensor={tensor}, so "
                f"they need the same batches, but after {counted(batches_before, 'batch')} their {reader.name} data "
                f"differs. Leave the sharding to the engine, or read part rank // {tensor} of world_size // {tensor}; "
                "and draw random numbers from the global generators, or from one that you have seeded."
            )
        elif len(set(checksums)) > 1:
            self.error = DataError(
                f"The {reader.name} data began alike on all processes, so each kept every n-th batch, but after "
                f'{counted(batches_before, "batch")} it differs between them. Set shard="self" if it divides itself '
                'among the processes, and shard="split" if not.'
            )


def _is_joinable(batch: Any, reader: Reader) -> bool:
    """Whether such batches, with their tensors concatenated and their counts added, are the batch of all their samples.

    A batch alone cannot show that: a time-first tensor looks like any other, and indices into the batch like labels.
    So this goes by who has made it, or by the user's word.
    """
    stated = reader.context.data.joinable
    if stated is False:
        return False
    if type(batch) is Packed:
        return _holds_only_tensors(batch[:3]) and batch.num_samples == len(batch.segments)
    if type(batch) is Padded:  # Filler rows must stay last.
        return _holds_only_tensors(batch[:3]) and batch.num_samples == len(batch.mask)
    if not _holds_only_tensors(batch):  # A number may be a count or a constant.
        return False
    if stated or _stacks_samples(reader.source):
        return True
    if reader.name == "train":
        reader.context.console.warn(
            "The hosts run each other's batches in turn, which is right but slow, as these are not from a DataLoader "
            "with the default collate_fn and batch_sampler. If each tensor has a row for each sample, and the step "
            "does not depend on a row's place in the batch, pass xt.Data(..., joinable=True), which in a config is "
            "loader.joinable=true. If not, joinable=False ends this warning.",
            cause="batches not joined",
        )
    return False


def _stacks_samples(source: Any) -> bool:
    """Whether it is a DataLoader that only stacks samples. A `batch_sampler` may lay a batch out, as in two halves."""
    return (
        isinstance(source, DataLoader)
        and (is_torchdata(source) or not overrides_iter(source))
        and is_plain_batch_sampler(source.batch_sampler)
        and source.collate_fn is default_collate
    )


def _holds_only_tensors(batch: Any) -> bool:
    leaves: list[Any] = []
    map_leaves(leaves.append, batch, (torch.Size,))
    return all(leaf is None or isinstance(leaf, torch.Tensor) for leaf in leaves)


def count_tokens(batches: list[Any]) -> int:
    """For a run with `max_tokens`. The field may also be one level down, as in `(encoding, labels)`."""
    total = 0
    for batch in batches:
        holders = [batch, *(branches(batch) or {}).values()]
        counts = (_sum_of_field(_token_field(holder)) for holder in holders)
        tokens = next((each for each in counts if each is not None), None)
        if tokens is None:
            raise ConfigError(
                f"max_tokens counts each batch's num_tokens, or else the ones in its attention_mask, but this "
                f"{type(batch).__name__} has neither. Add one of them, or end the run by max_steps."
            )
        total += tokens
    return total


def count_tokens_if_cheap(batches: list[Any]) -> int:
    """For a run that only logs the count. It neither searches a batch nor waits for a device."""
    total = 0
    for batch in batches:
        if type(batch) not in _TYPES_WITHOUT_FIELDS:
            field = _token_field(batch)
            if getattr(field, "is_cpu", True):
                total += _sum_of_field(field) or 0
    return total


def tokens_per_full_batch(source: Any) -> int | None:
    """How many tokens each batch has room for, if `source` is a chain of stages that packs or a DataLoader over one."""
    last = last_stage(source)
    if last is None or last.tokens_per_item is None:
        return None
    return last.tokens_per_item * (getattr(source, "batch_size", None) or 1)


def _token_field(batch: Any) -> Any:
    for name in _TOKEN_FIELDS:
        if isinstance(batch, Mapping):
            if name in batch:
                return batch[name]
            continue
        with contextlib.suppress(AttributeError, KeyError):  # Some classes look attributes up in a dict.
            return getattr(batch, name)
    return None


def _sum_of_field(field: Any) -> int | None:
    """None for what counts no tokens, such as a mask of pairs or one that is added to the attention scores."""
    if field is None or type(field) is int:
        return field
    try:
        numbers = torch.as_tensor(field)
    except (TypeError, ValueError, RuntimeError):
        return None
    if numbers.ndim > 2 or numbers.layout != torch.strided or numbers.is_nested:
        return None
    if numbers.is_floating_point() and not bool(((numbers >= 0) & numbers.isfinite()).all()):
        return None
    return int(numbers.sum(dtype=torch.int64))
