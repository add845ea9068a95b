"""Memory that a trainer shares with the workers of a stream."""

from __future__ import annotations

import ctypes
from multiprocessing.sharedctypes import RawArray, RawValue
from numbers import Integral
from typing import Any

from xltrain._utils.batches import ARRAYS, columns
from xltrain._utils.digests import digest, some_values
from xltrain.data.division._overlap import Sketch

COMPARED_ITEMS = 64

# What the workers are to do. Under ALONE and ONE a single worker reads; only ALONE still watches it.
# Checkpoints hold these numbers.
UNKNOWN, COMPARE, ALL, ALONE, ONE = range(5)

# What a stream has asked of `get_worker_info()`.
ID, COUNT, DATASET = 1, 2, 4
QUESTIONS = {"id": ID, "num_workers": COUNT, "dataset": DATASET}


class _Orders(ctypes.Structure):
    _fields_ = (
        ("role", ctypes.c_int64),
        ("pass_index", ctypes.c_int64),
        ("seed", ctypes.c_int64),
        ("lead_has_begun", ctypes.c_int64),
        ("first_salts", ctypes.c_int64 * 3),
        ("by_rank", ctypes.c_bool * 3),
        ("by_rank_from", ctypes.c_int64),
    )


class _Report(ctypes.Structure):
    _fields_ = (
        ("asked", ctypes.c_int64),
        ("ended", ctypes.c_int64),
        ("noted", ctypes.c_int64),
        ("first_items", ctypes.c_int64 * COMPARED_ITEMS),
        ("first_labels", ctypes.c_int64 * COMPARED_ITEMS),
        ("drawn", ctypes.c_bool * 3),
    )


class Board:
    """The `orders` for all workers, and each one's report and sketch."""

    def __init__(self, workers: int) -> None:
        self.orders: Any = RawValue(_Orders)
        self.reports: Any = RawArray(_Report, workers)
        self.sketches = [Sketch() for _ in range(workers)]

    def note_item(self, worker: int, number: int, item: Any) -> None:
        report = self.reports[worker]
        parts = [each for part in columns(item) for each in (part if isinstance(part, (list, tuple)) else [part])]
        labels = list(filter(_is_label, parts))
        report.first_items[number], report.first_labels[number] = digest(item), digest(labels)
        report.noted = number + 1

    def items(self, worker: int) -> list[int]:
        report = self.reports[worker]
        return list(report.first_items[: report.noted])


def _is_label(part: Any) -> bool:
    if isinstance(part, ARRAYS):
        return part.ndim < 2 and some_values(part, 1).dtype.kind in "iu"
    return isinstance(part, (Integral, str))
