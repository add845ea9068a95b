"""From a `Data` to the reader that suits its source."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from xltrain import _randomness
from xltrain.data._context import Context
from xltrain.data._scope import Scope
from xltrain.data._share import Share
from xltrain.data._source import Data, check_batches, is_function
from xltrain.data.division._hidden import HiddenWorkers
from xltrain.data.readers import _seeking
from xltrain.data.readers._base import Reader
from xltrain.data.readers._indexed import IndexedReader
from xltrain.data.readers._lists import ListReader
from xltrain.data.readers._streams import StreamReader


def open_reader(data: Data, name: str, context: Context, pass_index: int) -> Reader:
    """All processes must call this together."""
    source: Any = data.source
    hidden = HiddenWorkers()
    if is_function(source):
        with hidden:  # A generator expression starts its loader's workers as soon as it is made.
            source = _call(source, context, pass_index)
        check_batches(name, source)
    if isinstance(source, DataLoader) and not isinstance(source.dataset, IterableDataset):
        return IndexedReader(source, name, data, context)
    if type(source) in (list, tuple):
        return ListReader(source, name, data, context)
    if _seeking.suits(source, data):
        return _seeking.SeekingReader(source, name, data, context)
    return StreamReader(source, name, data, context, hidden)


def _call(function: Callable[[], Any], context: Context, pass_index: int) -> Any:
    peers, seed = context.peers, context.seed
    # Datasets write caches, so each host's first process goes ahead of the others.
    if peers.local_rank:
        peers.gather(None)
    # The seed is the same for every loader, so that functions which split one dataset agree.
    with Scope(_randomness.derive(seed, "build", pass_index), Share(peers.rank, peers.world_size, seed)):
        source = function()
    if not peers.local_rank:
        peers.gather(None)
    return source
