"""The one all-gather of integers that ends each step's forward and backward passes, before any weight changes.

It holds each rank's report on those passes, and the feed's counts for the following step. Over gloo it travels in the
last gradient bucket, where it costs no round trip of its own.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from xltrain.distributed.process_group import GlooCommunicator

Rows = list[list[int]]

_NUMBERS = 12
"""How many integers each rank sends."""
_FLOATS = 4 * _NUMBERS
"""In a bucket, each float holds 16 bits."""


class StepExchange:
    """All ranks call `start` and then its result, or `write` and then `read`, at the end of each step's passes.

    Args:
        report: Gives this rank's integers on the passes that have just ended.
        check: Takes all ranks' reports.

    Attributes:
        group: Its own, so that a collective which a rank has left out cannot be paired with this one.
        bucket_elements: The size of the tensor that `write` needs.
    """

    def __init__(self, comm: GlooCommunicator, report: Callable[[], list[int]], check: Callable[[Rows], None]) -> None:
        self.group = comm.new_group("gloo")
        self.bucket_elements = comm.world_size * _FLOATS
        self._comm, self._report, self._check = comm, report, check
        self._deferred: list[int] = []
        self._received: Rows = []
        self._report_length = 0

    def defer(self, numbers: list[int]) -> Callable[[], Rows]:
        """As `Communicator.all_gather_with_step`."""
        received: Rows = []
        self._deferred, self._received = numbers, received

        def wait() -> Rows:
            if not received:  # No step has run since.
                self._deferred = []
                received.extend(self._comm.all_gather_async(numbers, self.group)())
            return received

        return wait

    def start(self) -> Callable[[], None]:
        """Begin an all-gather of its own. Returns a function that waits for it."""
        wait = self._comm.all_gather_async(self._own_row(), self.group)
        return lambda: self._deliver(wait())

    def write(self, floats: Tensor) -> None:
        """Fill a part of a bucket so that the sum over the ranks is their rows, side by side."""
        row = torch.tensor(self._own_row(), dtype=torch.int64, device="cpu")
        floats.zero_().narrow(0, self._comm.rank * _FLOATS, _FLOATS).copy_(row.view(torch.int16))

    def read(self, floats: Tensor) -> None:
        """Take the rows from that part, after the all-reduce."""
        self._deliver(floats.to(torch.int16).view(torch.int64).view(-1, _NUMBERS).tolist())

    def _own_row(self) -> list[int]:
        report = self._report()
        self._report_length = len(report)
        row = report + self._deferred
        assert len(row) <= _NUMBERS
        return row + [0] * (_NUMBERS - len(row))

    def _deliver(self, rows: Rows) -> None:
        start, deferred, self._deferred = self._report_length, self._deferred, []
        if deferred:
            self._received.extend(row[start : start + len(deferred)] for row in rows)
        self._check([row[:start] for row in rows])
