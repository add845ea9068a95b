"""A contender's side of taking turns. Between its turns its process waits, and uses no processor."""

from __future__ import annotations

import json
import os
import socket
from collections.abc import Callable
from time import perf_counter, thread_time

from benchmarks.contenders import Figures


class Turns:
    def __init__(self, line: socket.socket, rank: int) -> None:
        self._line = line
        self._rank = rank

    def hand_over(self, figures: Figures) -> None:
        """Report this turn, and wait for the next. The process ends here when the harness has gone."""
        self._line.sendall(json.dumps(figures).encode() + b"\n")
        if not self._line.recv(1):
            os._exit(0)
        self._change_core()

    def _change_core(self) -> None:
        """Begin where the others begin. A process keeps to its last core, and shared cores differ in speed."""
        if hasattr(os, "sched_setaffinity"):
            cores = sorted(os.sched_getaffinity(0))
            os.sched_setaffinity(0, [cores[self._rank % len(cores)]])
            os.sched_setaffinity(0, cores)


class Stopwatch:
    """Cuts a training run into an untimed turn of `warm_up_steps`, and then turns of `steps`."""

    def __init__(self, hand_over: Callable[[Figures], None], steps: int, warm_up_steps: int) -> None:
        self.wait_for_device: Callable[[], None] = lambda: None
        self.after_warm_up: Callable[[], Figures] = dict
        """Figures that show whether the contenders do the same work, as they have all made as many steps."""
        self.after_turn: Callable[[], Figures] = dict
        self.hand_over = hand_over
        """Ends a turn. A contender that times something other than its steps calls this in place of `step`."""
        self.times_host = False
        """Whether to report the training thread's own processor time, which a faster device would not shorten."""
        self._host_began = 0.0
        self._steps = steps
        self._steps_left = warm_up_steps
        self._began: float | None = None

    def step(self) -> None:
        """Call this at the end of every step."""
        self._steps_left -= 1
        if self._steps_left:
            return
        self.wait_for_device()
        if self._began is None:
            self.hand_over(self.after_warm_up())
        else:
            figures = {"seconds": (perf_counter() - self._began) / self._steps}
            if self.times_host:
                figures["host"] = (thread_time() - self._host_began) / self._steps
            self.hand_over(figures | self.after_turn())
        self._steps_left = self._steps
        self._began, self._host_began = perf_counter(), thread_time()
