"""Snapshots of a model that is split over devices, to which each process gives its own pieces."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from xltrain._utils.shards import ShardedTensor
from xltrain.checkpoint.formats import check_links
from xltrain.checkpoint.shard_writer import ShardWriter, ranks_without_access
from xltrain.checkpoint.sharded import FORMAT
from xltrain.distributed.comm import Communicator
from xltrain.errors import ConfigError, NonFiniteError


@contextlib.contextmanager
def depot_for(
    run_dir: Path | None, remote: str | None, comm: Communicator, new_line: Callable[[], Communicator]
) -> Iterator[ShardWriter]:
    """A fit's depot. It is left once the last checkpoint is written."""
    far = []
    if run_dir is not None:
        comm.on_rank_zero(lambda: check_links(run_dir))
        far = ranks_without_access(run_dir, comm)
    if far and remote is None:
        raise ConfigError(
            f"Rank {far[0]} does not see rank 0's folder {run_dir}, and under parallel=fsdp each process saves its own "
            "pieces. Use a folder on a disk that all hosts share, or set engine.remote."
        )
    line = new_line()
    with contextlib.ExitStack() as stack:
        stack.push(lambda kind, *_: line.close(abruptly=kind is not None))
        yield stack.enter_context(contextlib.closing(ShardWriter(line, far)))


def in_pieces(
    state: dict[str, Any],
    shard_writer: ShardWriter,
    comm: Communicator,
    check_weights: Callable[[Mapping[str, Any]], None],
) -> dict[str, Any]:
    """A collected `state` as one of format 2. `check_weights` sees every piece, and stops all processes or none."""
    failure = None
    try:
        for name, value in state["model"].items():
            for part in [piece.read() for piece in value.shards] if isinstance(value, ShardedTensor) else [value]:
                check_weights({name: part})
    except NonFiniteError as error:
        failure = error
    for found in filter(None, comm.all_gather(failure)):
        raise found
    return shard_writer.register({**state, "format": FORMAT})
