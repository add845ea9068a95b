"""A host's first process: imports what its contenders need, and forks a process for each rank of each."""

from __future__ import annotations

import gc
import importlib
import json
import multiprocessing
import os
import socket
import sys
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any

from benchmarks.turns import Stopwatch, Turns


def _function(path: str) -> Callable[..., Any]:
    module, name = path.split(":")
    return getattr(importlib.import_module(f"benchmarks.{module}"), name)


def _enter(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)  # The ranks of a contender share it.
    os.chdir(folder)


def _take_turns(seat: dict[str, Any], lines: list[int]) -> None:
    # With another's line open here, the harness would not see that one die.
    for line in set(lines) - {seat["line"]}:
        os.close(line)
    os.environ.update(seat["environment"])
    function, folder = _function(seat["function"]), Path(seat["folder"])
    turns = Turns(socket.socket(fileno=seat["line"]), seat["rank"])
    if seat["steps"]:
        _enter(folder)
        function(Stopwatch(turns.hand_over, seat["steps"], seat["warm_up_steps"]), **seat["arguments"])
        raise RuntimeError(f"{seat['function']} returned, but must train until its process is ended.")
    for turn in count():
        _enter(folder / str(turn))
        figures = function(**seat["arguments"])
        gc.collect()
        turns.hand_over(figures)


def main(seats: list[dict[str, Any]]) -> None:
    for seat in seats:
        _function(seat["function"])
    lines = [seat["line"] for seat in seats]
    for seat in seats:
        multiprocessing.get_context("fork").Process(target=_take_turns, args=(seat, lines)).start()
    for line in lines:
        os.close(line)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
