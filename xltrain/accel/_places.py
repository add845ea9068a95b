"""Finds the line of a step that does something, such as reading a device's value on the host."""

from __future__ import annotations

import itertools
import os
import sysconfig
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_TORCH = os.path.dirname(torch.__file__) + os.sep
_XLTRAIN = str(Path(__file__).parents[1]) + os.sep
_NO_PLACE = (_TORCH, *(os.path.join(sysconfig.get_path("stdlib"), name) for name in ("warnings.py", "random.py")))

HUGGING_FACE_READS = (
    "A Hugging Face model does that to a 2-D attention_mask, and without one to its position_ids. Give it a 4-D "
    "attention_mask, which it takes as it is; for packed documents, make that from the batch's segments, so that they "
    "stay apart. docs/accelerators.md shows how."
)


class ReadFinder(TorchFunctionMode):
    """While it is entered, notes the first torch call during which `count_reads()` goes up."""

    def __init__(self, count_reads: Callable[[], int]) -> None:
        super().__init__()
        self._count_reads = count_reads
        self.place: str | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = self._count_reads()
        result = func(*args, **(kwargs or {}))
        if self.place is None and self._count_reads() > before:
            self.place = users_place()
        return result


def users_place() -> str:
    """The innermost running line outside torch; if that is in a library, also the user's line that led there."""
    outside = [frame for frame in reversed(traceback.extract_stack()) if not frame.filename.startswith(_NO_PLACE)]
    frames = list(itertools.dropwhile(lambda frame: frame.filename.startswith(_XLTRAIN), outside))
    place = f"{frames[0].filename}:{frames[0].lineno}"
    for frame in frames:
        if frame.filename.startswith(_XLTRAIN):
            break
        if not _is_installed(frame.filename):
            if frame is not frames[0]:
                place += f", called from {frame.filename}:{frame.lineno}"
            break
    return place


def _is_installed(filename: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(filename).parts)
