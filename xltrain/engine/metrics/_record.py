"""Where every metric ends up: among the latest values, in `metrics.jsonl`, with the callbacks and the trackers."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from types import MappingProxyType
from typing import Any

from torch import Tensor

from xltrain._utils.console import Console, nearest
from xltrain.distributed.comm import Communicator
from xltrain.engine.metrics import _matrices, _names
from xltrain.engine.metrics._directions import Directions
from xltrain.engine.metrics._figures import Figures
from xltrain.engine.metrics._tally import Tally
from xltrain.errors import ConfigError
from xltrain.hooks import Run, Tracker
from xltrain.metrics import Mean, Sum
from xltrain.storage.files import disk_warning
from xltrain.storage.records import MetricsFile
from xltrain.storage.run_folder import RunFolder


def _whole(value: Any) -> Any:
    """A figure made from split weights or gradients as a number. As a tensor, it is one process's part alone."""
    if isinstance(value, Mean):
        return Mean(_whole(value.value), _whole(value.weight))
    if isinstance(value, Sum):
        return Sum(_whole(value.value))
    if hasattr(value, "device_mesh") and value.numel() == 1:
        return value.item()
    return value


class Record:
    """It writes into `folder`, or nowhere if that is None. A full disk costs the record, not the run."""

    def __init__(
        self,
        run: Run,
        folder: RunFolder | None,
        tracker: Tracker,
        call_hooks: Callable[[str, dict[str, float]], None],
        comm: Communicator,
        console: Console,
    ) -> None:
        self.latest: dict[str, float] = {}
        self.names = _names.Names(console.warn)
        self.directions = Directions(comm)
        self._matrices: dict[str, Tensor] = {}
        self._folder = folder
        self.notes = Tally(run.accel)
        """What `run.log` has been given since the last log."""
        self.log_training: Callable[[], None] | None = None
        """In a fit, logs the training metrics that are pending."""
        self._run = run
        self._accel = run.accel
        self._file: MetricsFile | None = None
        if folder is not None:
            self._file = MetricsFile(folder.metrics)
        self._tracker = tracker
        self._call_hooks = call_hooks
        self._comm = comm
        self._warn = console.warn
        self.held_notes = self.new_figures()
        self._holding = False
        self._note_prefix = ""
        run.metrics, run.matrices = MappingProxyType(self.latest), MappingProxyType(self._matrices)

    def new_figures(self, with_rows: bool = False) -> Figures:
        return Figures(self._accel.keep, self.names, with_rows)

    def note(self, name: str, value: Any) -> None:
        _names.check(name)
        if "/" not in name:
            name = self._note_prefix + name
        self.held_notes.add_metric(name, _whole(value), 1)
        if not self._holding:
            self.take_held_notes()

    def take_held_notes(self) -> None:
        self.notes.take(self.held_notes)

    @contextlib.contextmanager
    def holding_notes(self) -> Iterator[Figures]:
        """Leave notes in `held_notes`, so that a recorded step can make them again."""
        self._holding = True
        try:
            yield self.held_notes
        finally:
            self._holding = False

    @contextlib.contextmanager
    def noting_under(self, prefix: str) -> Iterator[None]:
        """Keep the notes of one evaluation loader apart from the others."""
        outer, self.notes, self._note_prefix = self.notes, Tally(self._accel), prefix
        try:
            yield
        finally:
            self.notes, self._note_prefix = outer, ""

    def collect_notes(self) -> dict[str, Any]:
        """All processes must call this, and each method below."""
        return {self.names.free(name): value for name, value in self.notes.collect(self._comm).items()}

    def log(self, metrics: dict[str, Any] | None = None) -> None:
        """Log `metrics`, together with what `run.log` has been given."""
        metrics = self.keep_matrices((metrics or {}) | self.collect_notes())
        if metrics:
            self.publish("on_log", metrics)

    def keep_matrices(self, metrics: dict[str, Any]) -> dict[str, float]:
        """Store and draw the tensors among `metrics`, and give the numbers."""
        matrices = {name: value for name, value in metrics.items() if isinstance(value, Tensor)}
        if not matrices:
            return metrics
        self._matrices.update(matrices)
        if self._folder is not None:
            with self.surviving():
                _matrices.save(self._folder.matrices / f"{self._run.stage}.npz", matrices)
        for name, matrix in matrices.items():
            if matrix.ndim > 1 and matrix.numel() and self._run.rank == 0:
                self._tracker.log_image(name, _matrices.heat_map(matrix), self._run.step)
        return {name: value for name, value in metrics.items() if name not in matrices}

    def publish(self, hook: str, metrics: dict[str, float]) -> None:
        self.latest.update(metrics)
        if self._file is not None:
            with self.surviving():
                self._file.write(self._run.step, self._run.epoch, metrics)
        self._call_hooks(hook, metrics)
        self._tracker.log_scalars(metrics, self._run.step)

    def read(self, name: str, reader: str) -> float:
        """The latest value of a metric that `reader` monitors."""
        self.log()
        if name not in self.latest and not name.startswith("val/") and self.log_training is not None:
            self.log_training()
        if name in self.latest:
            return self.latest[name]
        known = sorted(self.latest)
        remedy = "Return a loss or a metric from eval_step."
        if known:
            remedy = f"Try monitor={nearest(name, known, 0)!r}."
        raise ConfigError(
            f"{reader} monitors {name!r}, but the run's metrics are: {', '.join(known) or 'none'}. {remedy}"
        )

    def rewind(self, step: int) -> None:
        """Forget what was logged after `step`, which is about to be trained again."""
        if self._file is not None:
            with self.surviving():
                self._file.rewind(step)

    def close(self) -> None:
        file, self._file, self.log_training = self._file, None, None
        if file is not None:
            with self.surviving():
                file.close()

    @contextlib.contextmanager
    def surviving(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._warn("journal", disk_warning(self._run.run_dir, error))
