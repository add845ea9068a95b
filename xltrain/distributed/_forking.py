"""Keeps a forked worker from collecting its parent's garbage.

That may hold an ended run's process group, whose destructor waits for ever for threads that only the parent has.
"""

from __future__ import annotations

import gc
import os
import threading
import time

_forking_thread = threading.local()


def spare_groups_in_forks() -> None:
    os.register_at_fork(before=_pause, after_in_parent=_carry_on, after_in_child=_forget_and_carry_on)


def _pause() -> None:
    """Other modules' handlers run before ours in the child, and could set off a collection."""
    _forking_thread.collects = gc.isenabled()
    gc.disable()
    # gloo's thread enters Python to free a collective's tensors just after it ends. Before 3.12, a child that is
    # forked in that moment waits for ever for the interpreter's lock on its list of threads.
    time.sleep(0.002)


def _carry_on() -> None:
    if _forking_thread.collects:
        gc.enable()


def _forget_and_carry_on() -> None:
    gc.freeze()
    _carry_on()
