"""`run.writer`: torch's `SummaryWriter`, on the run's own event file.

It overrides a private method of torch's. Should that be renamed, the writer still writes, to a file of its own.
"""

from __future__ import annotations

import tempfile
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from torch.utils.tensorboard import FileWriter, SummaryWriter

from xltrain._utils.redaction import redacted
from xltrain.hooks import Tracker
from xltrain.trackers._events import EventFile


class _Tee:
    """Puts each event into the file, and gives the scalars, texts and images in it to a tracker too."""

    def __init__(self, events: EventFile, copy_to: Tracker, folder: str) -> None:
        self._events = events
        self._folder = folder
        self._copy_to = copy_to

    def add_event(self, event: Event) -> None:
        self._events.add_event(event)
        for value in event.summary.value:
            kind, plugin = value.WhichOneof("value"), value.metadata.plugin_data.plugin_name
            if kind == "simple_value":
                self._copy_to.log_scalars({value.tag: value.simple_value}, event.step)
            elif kind == "image":
                self._copy_to.log_image(value.tag, value.image.encoded_image_string, event.step)
            elif plugin == "scalars":
                self._copy_to.log_scalars(
                    {value.tag: [*value.tensor.float_val, *value.tensor.double_val][0]}, event.step
                )
            elif plugin == "text":
                name = value.tag.removesuffix("/text_summary")
                self._copy_to.log_text(name, value.tensor.string_val[0].decode(), event.step)

    def get_logdir(self) -> str:
        return self._folder

    def flush(self) -> None:
        """Nothing is held back."""

    def close(self) -> None:
        """The file is the tracker's."""


class _TeeWriter(FileWriter):
    def __init__(self, tee: _Tee) -> None:
        self.event_writer: Any = tee


class Writer(SummaryWriter):
    """Writes to `events`, and passes scalars, texts and images on to `copy_to`."""

    def __init__(self, events: EventFile, copy_to: Tracker) -> None:
        self._events = events
        folder = str(events.folder)
        if events.folder is None:
            # A few methods, such as `add_embedding`, write files of their own.
            self._scratch = tempfile.TemporaryDirectory()
            folder = self._scratch.name
        self._tee_writer = _TeeWriter(_Tee(events, copy_to, folder))
        super().__init__(folder)

    def add_text(
        self, tag: str, text_string: str, global_step: int | None = None, walltime: float | None = None
    ) -> None:
        """As torch's, less any secret in the text."""
        super().add_text(tag, redacted(text_string), global_step, walltime)

    def add_metrics(self, metrics: dict[str, float], step: int) -> None:
        """Write the run's own metrics, which the other trackers have already."""
        self._events.add_scalars(metrics, step)

    def close(self) -> None:
        super().close()
        if hasattr(self, "_scratch"):
            self._scratch.cleanup()

    def _get_file_writer(self) -> FileWriter:
        if self.all_writers is None:
            vars(self).update(file_writer=self._tee_writer, all_writers={self.log_dir: self._tee_writer})
        return self._tee_writer
