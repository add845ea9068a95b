"""Passes a run's record on to its trackers, none of which can end the run."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from xltrain._utils.redaction import redacted
from xltrain._utils.tree import map_leaves
from xltrain.engine._class_names import by_class
from xltrain.hooks import Run, Tracker
from xltrain.storage.files import read_json, write_json
from xltrain.storage.run_folder import RunFolder


class _NoWriter:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *args, **kwargs: None


@contextlib.contextmanager
def _surviving(run: Run, name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        run.warn(
            f"The tracker {name} failed: {type(error).__name__}: {error}. The run goes on, with gaps in that tracker's "
            "record.",
            f"tracker {name}",
        )


class _Several(Tracker):
    """Several trackers as one."""

    def __init__(self, run: Run) -> None:
        self.members: dict[str, Tracker] = {}
        self._run = run

    def log_config(self, config: dict[str, Any]) -> None:
        config = map_leaves(lambda leaf: redacted(leaf) if isinstance(leaf, str) else leaf, config)
        self._each(lambda tracker: tracker.log_config(config))

    def log_scalars(self, scalars: dict[str, float], step: int) -> None:
        if scalars:
            self._each(lambda tracker: tracker.log_scalars(dict(scalars), step))

    def log_text(self, name: str, text: str, step: int) -> None:
        self._each(lambda tracker: tracker.log_text(name, redacted(text), step))

    def log_image(self, name: str, image: bytes, step: int) -> None:
        self._each(lambda tracker: tracker.log_image(name, image, step))

    def flush(self) -> None:
        self._each(lambda tracker: tracker.flush())

    def finish(self, status: str) -> None:
        self._each(lambda tracker: tracker.finish(status))
        self.members = {}

    def _each(self, action: Callable[[Tracker], None]) -> None:
        for name, tracker in self.members.items():
            with _surviving(self._run, name):
                action(tracker)


class Trackers(_Several):
    """The trackers of this process, which may be none, and `run.writer`.

    That writer fills `writers_tracker` by itself, and passes what it is given on to the others.
    """

    def __init__(
        self,
        run: Run,
        trackers: Sequence[Tracker],
        open_writer: Callable[[Run, Tracker], Any],
        writers_tracker: Tracker,
    ) -> None:
        super().__init__(run)
        self._trackers = trackers
        self._open_writer = open_writer
        self._writers_tracker = writers_tracker
        self._others = _Several(run)
        self._writer: Any = None

    def writer(self) -> Any:
        if not self._trackers:
            return _NoWriter()
        if self._writer is None:
            self._writer = self._open_writer(self._run, self._others)
        return self._writer

    def start_all(self, earlier: RunFolder | None, folder: RunFolder | None) -> None:
        """Start each with the id that the `earlier` folder has for it, and keep new ids in `folder`."""
        ids: dict[str, Any] = {}
        if self._trackers and earlier is not None:
            ids = read_json(earlier.tracker_ids) or {}
        for name, tracker in by_class(self._trackers).items():
            with _surviving(self._run, name):
                run_id = tracker.start(self._run, ids.get(name))
                self.members[name] = tracker
                if folder is not None and run_id not in (None, ids.get(name)):
                    ids[name] = run_id
                    write_json(folder.tracker_ids, ids)
        self._others.members = {name: each for name, each in self.members.items() if each is not self._writers_tracker}

    def flush(self) -> None:
        if self._writer is not None:
            with _surviving(self._run, "TensorBoard"):
                self._writer.flush()
        super().flush()

    def finish(self, status: str) -> None:
        writer, self._writer, self._trackers, self._others.members = self._writer, None, (), {}
        if writer is not None:
            with _surviving(self._run, "TensorBoard"):
                writer.close()
        super().finish(status)
