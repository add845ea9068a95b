"""`run.writer`: a `SummaryWriter` that writes to the run's event file, and copies what it can to the other trackers.

It is a separate module from `tensorboard.py` because `torch.utils.tensorboard` is slow to import.
"""

from __future__ import annotations

import tempfile

from tensorboard.compat.proto.event_pb2 import Event

from xltrain._compat.summary_writer import RedirectedSummaryWriter
from xltrain._utils.redaction import redacted
from xltrain.hooks import Tracker
from xltrain.trackers.event_file import EventFile


class RunWriter(RedirectedSummaryWriter):
    """Writes to `events`, and passes scalars, texts and images on to `copy_to`."""

    def __init__(self, events: EventFile, copy_to: Tracker) -> None:
        self._events = events
        self._copy_to = copy_to
        # A few methods, such as `add_embedding`, write files of their own, even in a run that has no folder.
        self._scratch = tempfile.TemporaryDirectory() if events.folder is None else None
        super().__init__(self._scratch.name if self._scratch else str(events.folder), self._write_and_copy)

    def add_text(
        self, tag: str, text_string: str, global_step: int | None = None, walltime: float | None = None
    ) -> None:
        """`SummaryWriter.add_text`, with secrets redacted."""
        super().add_text(tag, redacted(text_string), global_step, walltime)

    def add_metrics(self, metrics: dict[str, float], step: int) -> None:
        """Write the engine's metrics to the event file only, since the engine sends them to other trackers itself."""
        self._events.add_scalars(metrics, step)

    def close(self) -> None:
        super().close()
        if self._scratch is not None:
            self._scratch.cleanup()

    def _write_and_copy(self, event: Event) -> None:
        self._events.add_event(event)
        for value in event.summary.value:
            kind, plugin = value.WhichOneof("value"), value.metadata.plugin_data.plugin_name
            if kind == "simple_value":
                self._copy_to.log_scalars({value.tag: value.simple_value}, event.step)
            elif kind == "image":
                self._copy_to.log_image(value.tag, value.image.encoded_image_string, event.step)
            elif plugin == "scalars":
                number = [*value.tensor.float_val, *value.tensor.double_val][0]
                self._copy_to.log_scalars({value.tag: number}, event.step)
            elif plugin == "text":
                name = value.tag.removesuffix("/text_summary")
                self._copy_to.log_text(name, value.tensor.string_val[0].decode(), event.step)
