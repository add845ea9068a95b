"""What the engine lends to the code that reads data."""

from __future__ import annotations

from dataclasses import dataclass, field

from xltrain._utils.console import Console
from xltrain._utils.peers import Peers, Requests, Watch


@dataclass(frozen=True)
class Context:
    """The defaults suit a single process."""

    seed: int = 0
    peers: Peers = field(default_factory=Peers)
    requests: Requests = field(default_factory=lambda: Requests(Peers()))
    console: Console = field(default_factory=Console)
    watch: Watch = field(default_factory=Watch)
    compare_shapes: bool = False
