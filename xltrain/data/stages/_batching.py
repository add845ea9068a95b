"""Groups samples into lists: by count, by a size budget, or into buckets of fixed shapes."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from xltrain.errors import DataError


@dataclass(frozen=True)
class Shape:
    """What a bucket's batches are padded to."""

    rows: int
    width: int


class Bucketed(list[Any]):
    """A batch from a bucket. It tells `pad` its shape."""

    def __init__(self, samples: Iterable[Any] = (), shape: Shape | None = None) -> None:
        super().__init__(samples)
        self.shape = shape


@dataclass(frozen=True)
class Grouping:
    """`batch`'s settings. With `shapes` it fills buckets, else with a `budget` it fills that, else it counts."""

    size: int | None
    budget: float | None
    shapes: list[Shape] | None
    length: Callable[[Any], Any]
    drop_last: bool

    @property
    def only_counts(self) -> bool:
        return self.budget is None and self.shapes is None

    def __call__(self, samples: Iterator[Any]) -> Iterator[list[Any]]:
        return self.group(samples, self.length)

    def group(self, samples: Iterator[Any], length: Callable[[Any], Any]) -> Iterator[list[Any]]:
        if self.shapes is not None:
            return by_bucket(samples, self.shapes, length, self.drop_last)
        if self.budget is not None:
            return by_budget(samples, self.budget, self.size, length)
        assert self.size is not None
        return by_count(samples, self.size, self.drop_last)

    def rows_of(self, width: int) -> int:
        """How many samples of that length make a whole batch."""
        return bucket_shapes([width], self.size, self.budget, 1)[0].rows


def by_count(samples: Iterator[Any], size: int, drop_last: bool) -> Iterator[list[Any]]:
    batch: list[Any] = []
    for sample in samples:
        batch.append(sample)
        if len(batch) == size:
            yield batch
            batch = []
    if batch and not drop_last:
        yield batch


def by_budget(
    samples: Iterator[Any], budget: float, size: int | None, length: Callable[[Any], Any]
) -> Iterator[list[Any]]:
    """The budget bounds the padded size. A sample that exceeds it alone is a batch of its own."""
    batch: list[Any] = []
    longest = 0
    for sample in samples:
        own = length(sample)
        if batch and (len(batch) == size or max(longest, own) * (len(batch) + 1) > budget):
            yield batch
            batch, longest = [], 0
        batch.append(sample)
        longest = max(longest, own)
    if batch:
        yield batch


def bucket_shapes(widths: Iterable[int], size: int | None, budget: float | None, multiple_of: int) -> list[Shape]:
    shapes = []
    for width in sorted(set(widths)):
        limits = [limit for limit in (size, None if budget is None else int(budget // width)) if limit is not None]
        rows = max(1, min(limits))
        shapes.append(Shape(rows - rows % multiple_of or rows, width))
    return shapes


def by_bucket(
    samples: Iterator[Any], shapes: list[Shape], length: Callable[[Any], Any], drop_last: bool
) -> Iterator[Bucketed]:
    widths = [shape.width for shape in shapes]
    waiting = [Bucketed(shape=shape) for shape in shapes]
    for sample in samples:
        own = length(sample)
        index = bisect_left(widths, own)
        if index == len(widths):
            raise DataError(
                f"A sample of length {own} is longer than the last of buckets={widths}. "
                "Add a longer bucket, or filter() such samples out before batch()."
            )
        waiting[index].append(sample)
        if len(waiting[index]) == shapes[index].rows:
            yield waiting[index]
            waiting[index] = Bucketed(shape=shapes[index])
    if not drop_last:
        yield from (batch for batch in waiting if batch)
