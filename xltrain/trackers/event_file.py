"""Writes a TensorBoard event file, synchronously.

TensorBoard's own writer is a background thread, which dies for good if the disk is full for a moment.
"""

from __future__ import annotations

import socket
import time
from collections.abc import Callable
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from xltrain.storage.files import AppendOnlyFile


class EventFile:
    """Writes each event at once, whole or not at all. With no `folder`, events are dropped."""

    def __init__(self, folder: Path | None, on_failure: Callable[[OSError], None]) -> None:
        self.folder = folder
        self._on_failure = on_failure
        self._file: AppendOnlyFile | None = None
        self._header: list[Event] = []
        """The events that must precede all others in the file, until they are written."""
        self.restart(None)

    def restart(self, purge_from: int | None) -> None:
        """Continue in a new file. TensorBoard then discards the earlier files' events from step `purge_from` on."""
        self.close()
        self._header = [Event(wall_time=time.time(), file_version="brain.Event:2")]
        if purge_from is not None:
            start = SessionLog(status=SessionLog.START)
            self._header.append(Event(wall_time=time.time(), step=purge_from, session_log=start))

    def add_summary(self, summary: Summary, step: int) -> None:
        self.add_event(Event(wall_time=time.time(), step=step, summary=summary))

    def add_scalars(self, scalars: dict[str, float], step: int) -> None:
        # One event for all, as each event costs far more than each value in it.
        values = [Summary.Value(tag=name, simple_value=value) for name, value in scalars.items()]
        if values:
            self.add_summary(Summary(value=values), step)

    def add_event(self, event: Event) -> None:
        if self.folder is None:
            return
        if self._file is None:
            # TensorBoard reads a folder's files in the order of their names.
            seconds, nanoseconds = divmod(time.time_ns(), 10**9)
            name = f"events.out.tfevents.{seconds:010}.{nanoseconds:09}.{socket.gethostname()}"
            self._file = AppendOnlyFile(self.folder / name)
        records = RecordWriter(self._file)
        try:
            while self._header:
                records.write(self._header[0].SerializeToString())
                del self._header[0]
            records.write(event.SerializeToString())
        except OSError as error:
            self._on_failure(error)

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()
