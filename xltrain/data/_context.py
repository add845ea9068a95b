"""What the engine lends to the code that reads data."""

from __future__ import annotations

from dataclasses import dataclass, field

from xltrain._utils.console import Console
from xltrain.distributed.comm import Communicator, LoaderWait, SyncedFlags


@dataclass(frozen=True)
class Context:
    """The defaults suit a single process."""

    seed: int = 0
    comm: Communicator = field(default_factory=Communicator)
    flags: SyncedFlags = field(default_factory=lambda: SyncedFlags(Communicator()))
    console: Console = field(default_factory=Console)
    loader_wait: LoaderWait = field(default_factory=LoaderWait)
    compare_shapes: bool = False
