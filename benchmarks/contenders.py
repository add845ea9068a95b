"""What a table is made from: who runs against whom, and in what kind of process."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Figures = dict[str, float]
"""What one turn measured. "seconds" is compared; `tables` has a column for some other names."""


@dataclass(frozen=True)
class Host:
    """A Python and its environment. The contenders on one host are forked from one process, after the imports."""

    python: str = sys.executable
    environment: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class Contender:
    """A row. `function` is `module:name` in this package, and gets `arguments`.

    Without `steps`, it is called once a turn in an empty folder, and returns its `Figures`.
    With `steps`, it is called once, with a `Stopwatch` first, and trains without end: a turn is that many steps.
    `needs` is a package without which the row is left out. A very slow row sits out after `most_rounds`.
    """

    name: str
    function: str
    arguments: Mapping[str, Any] = field(default_factory=dict)
    steps: int | None = None
    warm_up_steps: int = 64
    host: Host = field(default_factory=Host)
    processes: int = 1
    needs: str | None = None
    most_rounds: int = sys.maxsize


@dataclass(frozen=True)
class Comparison:
    """A table. The first contender is the baseline, and `unit` says what "seconds" is the time of.

    Each row gets `time_share` of the usual time. `most_rounds` caps the fewest rounds, for turns that are very long.
    """

    caption: str
    contenders: Sequence[Contender]
    unit: str = "a step"
    time_share: float = 1.0
    most_rounds: int = sys.maxsize
