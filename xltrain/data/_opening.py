"""From a `Data` to the reader that suits its source."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from xltrain._utils import random_state
from xltrain.data._context import Context
from xltrain.data.division._hidden import HiddenWorkers
from xltrain.data.division._rank_seeds import RankHistory
from xltrain.data.readers import _seeking
from xltrain.data.readers._base import Reader
from xltrain.data.readers._indexed import IndexedReader
from xltrain.data.readers._lists import ListReader
from xltrain.data.readers._streams import StreamReader
from xltrain.data.scope import DataRank, Scope
from xltrain.data.spec import Data, check_batches, is_function
from xltrain.data.stages.mixing import Mix
from xltrain.data.stages.stream import last_stage
from xltrain.errors import DataError


def open_reader(data: Data, name: str, context: Context, pass_index: int, history: RankHistory) -> Reader:
    """All processes must call this together."""
    source: Any = data.source
    hidden, make = HiddenWorkers(), None
    if is_function(source):
        make = partial(_call, source, context, pass_index)
        with hidden:  # A generator expression starts its loader's workers as soon as it is made.
            source = _in_turn(make, context)
        check_batches(name, source)
    if isinstance(source, DataLoader) and not isinstance(source.dataset, IterableDataset):
        return IndexedReader(source, name, data, context, history)
    if type(source) in (list, tuple):
        return ListReader(source, name, data, context, history)
    if _seeking.suits(source, data):
        return _seeking.SeekingReader(source, name, data, context, history)
    _refuse_undivided_parts(source, data, name, context)
    return StreamReader(source, name, data, context, history, hidden, make)


def _refuse_undivided_parts(source: Any, data: Data, name: str, context: Context) -> None:
    """Looking can't find these repeats: the other parts make the readers differ, and `pack` hides equal samples."""
    last, readers = last_stage(source), context.comm.world_size * max(getattr(source, "num_workers", 0), 1)
    if last is None or data.shard != "auto" or readers == 1:
        return
    parts = [part for stage in last.walk() if isinstance(stage, Mix) for part in stage.undivided_parts]
    if parts:
        raise DataError(
            f"The {name} data mixes a part that is divided among its {readers} readers with a stream(...), which is "
            f"not: {', '.join(map(repr, parts))}. Its samples would come {readers} times, unless it divides itself. If "
            'it does, set shard="self". If not, begin it with records(...) or source(...), or set shard="split".'
        )


def _in_turn(make: Callable[[], Any], context: Context) -> Any:
    """Datasets write caches, so each host's first process goes ahead of the others."""
    comm = context.comm
    if comm.local_rank:
        comm.all_gather(None)
    source = make()
    if not comm.local_rank:
        comm.all_gather(None)
    return source


def _call(function: Callable[[], Any], context: Context, pass_index: int) -> Any:
    comm, seed = context.comm, context.seed
    # The seed is the same for every loader, so that functions which split one dataset agree.
    with Scope(random_state.derive(seed, "build", pass_index), DataRank(comm.rank, comm.world_size, seed)):
        return function()
