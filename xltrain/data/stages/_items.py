"""Stages that change, drop or reorder single items.

All are generators, so a `StopIteration` from the user's function is an error and not the end of the data.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

from xltrain.data.stages._origins import undivided


def mapped(items: Iterator[Any], function: Callable[[Any], Any]) -> Iterator[Any]:
    for item in items:
        yield function(item)


def flattened(items: Iterator[Any], function: Callable[[Any], Iterable[Any]], divided: bool) -> Iterator[Any]:
    for item in items:
        outputs = function(item)
        yield from undivided(outputs) if divided else outputs


def filtered(items: Iterator[Any], keep: Callable[[Any], object]) -> Iterator[Any]:
    for item in items:
        if keep(item):
            yield item


def shuffled(items: Iterator[Any], buffer: int, seed: int) -> Iterator[Any]:
    generator = random.Random(seed)
    held: list[Any] = []
    for item in items:
        held.append(item)
        if len(held) == buffer:
            chosen = generator.randrange(buffer)
            held[chosen], held[-1] = held[-1], held[chosen]
            yield held.pop()
    generator.shuffle(held)
    while held:
        yield held.pop()


def sorted_in_windows(items: Iterator[Any], window: int, key: Callable[[Any], Any]) -> Iterator[Any]:
    while held := sorted(islice(items, window), key=key):
        held.reverse()
        while held:
            yield held.pop()
