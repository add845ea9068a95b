"""torch's `SummaryWriter`, with its events redirected to a function. torch offers no public way to do that."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from torch.utils.tensorboard import FileWriter, SummaryWriter

from xltrain._compat.private import optional, unsupported
from xltrain.errors import XltrainWarning

_OVERRIDDEN = "torch.utils.tensorboard:SummaryWriter._get_file_writer"


class RedirectedSummaryWriter(SummaryWriter):
    """Passes each event to `on_event`, and opens no event file in `folder`.

    If torch no longer has the private method that this overrides, it warns, and writes to a file of its own there.
    """

    def __init__(self, folder: str, on_event: Callable[[Event], None]) -> None:
        if optional(_OVERRIDDEN) is None:
            warnings.warn(str(unsupported(_OVERRIDDEN, "Copying run.writer to other trackers")), XltrainWarning, 2)
        self._redirected = _FileWriter(_EventWriter(folder, on_event))
        super().__init__(folder)

    def _get_file_writer(self) -> FileWriter:
        if self.all_writers is None:
            vars(self).update(file_writer=self._redirected, all_writers={self.log_dir: self._redirected})
        return self._redirected


class _FileWriter(FileWriter):
    def __init__(self, event_writer: _EventWriter) -> None:
        self.event_writer: Any = event_writer


class _EventWriter:
    """The part of TensorBoard's `EventFileWriter` that torch's `FileWriter` calls."""

    def __init__(self, folder: str, on_event: Callable[[Event], None]) -> None:
        self._folder = folder
        self.add_event = on_event

    def get_logdir(self) -> str:
        return self._folder

    def flush(self) -> None:
        """Nothing is buffered."""

    def close(self) -> None:
        """There is no file to close."""
