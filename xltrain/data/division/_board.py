"""Memory that a trainer shares with the workers of a stream."""

from __future__ import annotations

import ctypes
from multiprocessing.sharedctypes import RawArray, RawValue
from typing import Any

from xltrain.data.division._overlap import Sketch

COMPARED_ITEMS = 64

# What the workers are to do. Under ALONE and ONE a single worker reads; only ALONE still watches it.
# Checkpoints hold these numbers.
UNKNOWN, COMPARE, ALL, ALONE, ONE, OTHERS = range(6)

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
    )


class _Report(ctypes.Structure):
    _fields_ = (
        ("asked", ctypes.c_int64),
        ("ended", ctypes.c_int64),
        ("noted", ctypes.c_int64),
        ("first_items", ctypes.c_int64 * COMPARED_ITEMS),
    )


class Board:
    """The `orders` for all workers, and each one's report and sketch."""

    def __init__(self, workers: int) -> None:
        self.orders: Any = RawValue(_Orders)
        self.reports: Any = RawArray(_Report, workers)
        self.sketches = [Sketch() for _ in range(workers)]

    def note_item(self, worker: int, number: int, fingerprint: int) -> None:
        report = self.reports[worker]
        report.first_items[number] = fingerprint
        report.noted = number + 1

    def items(self, worker: int) -> list[int]:
        report = self.reports[worker]
        return list(report.first_items[: report.noted])
