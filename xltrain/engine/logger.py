"""Where every metric ends up: among the latest values, in `metrics.jsonl`, with the callbacks and the trackers."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np
from torch import Tensor

from xltrain._utils import metric_direction
from xltrain._utils.console import Console, nearest
from xltrain._utils.redaction import redacted
from xltrain._utils.tree import map_leaves
from xltrain.distributed.comm import Communicator
from xltrain.engine.hooks import by_class_name
from xltrain.engine.metrics import MetricAccumulator, Names, StepMetrics, check_metric_name
from xltrain.errors import ConfigError
from xltrain.hooks import Run, Tracker
from xltrain.metrics import Mean, Sum
from xltrain.storage.files import atomic_write, disk_warning, read_json, write_json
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


class MetricLogger:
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
        self.names = Names(console.warn)
        self.directions = Directions(comm)
        self._matrices: dict[str, Tensor] = {}
        self._folder = folder
        self.notes = MetricAccumulator(run.accel)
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
        self.deferred_values = self.new_figures()
        self._holding = False
        self._note_prefix = ""
        run.metrics, run.matrices = MappingProxyType(self.latest), MappingProxyType(self._matrices)

    def new_figures(self, with_rows: bool = False) -> StepMetrics:
        return StepMetrics(self._accel.keep, self.names, with_rows)

    def note(self, name: str, value: Any) -> None:
        check_metric_name(name)
        if "/" not in name:
            name = self._note_prefix + name
        self.deferred_values.add_metric(name, _whole(value), 1)
        if not self._holding:
            self.commit_deferred_values()

    def commit_deferred_values(self) -> None:
        self.notes.take(self.deferred_values)

    @contextlib.contextmanager
    def deferring_values(self) -> Iterator[StepMetrics]:
        """Leave notes in `deferred_values`, so that a recorded step can make them again."""
        self._holding = True
        try:
            yield self.deferred_values
        finally:
            self._holding = False

    @contextlib.contextmanager
    def noting_under(self, prefix: str) -> Iterator[None]:
        """Keep the notes of one evaluation loader apart from the others."""
        outer, self.notes, self._note_prefix = self.notes, MetricAccumulator(self._accel), prefix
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
                _save_matrices(self._folder.matrices / f"{self._run.stage}.npz", matrices)
        for name, matrix in matrices.items():
            if matrix.ndim > 1 and matrix.numel() and self._run.rank == 0:
                self._tracker.log_image(name, _heat_map(matrix), self._run.step)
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


class Directions:
    """torchmetrics' `higher_is_better` decides for the metrics that an `eval_step` has returned; else the name does."""

    def __init__(self, comm: Communicator) -> None:
        self.declared: dict[str, str] = {}
        self._comm = comm

    def learn(self, objects: Mapping[str, Any]) -> None:
        """Note what torchmetrics' metrics and collections declare. All processes must call this."""
        metrics = dict(objects)
        for name, metric in objects.items():
            if hasattr(metric, "items"):
                metrics |= {f"{name}/{key}": member for key, member in metric.items()}
        flags = {name: getattr(metric, "higher_is_better", None) for name, metric in metrics.items()}
        # A process that had no batch has met none of them.
        for view in self._comm.all_gather(flags):
            self.declared |= {name: "max" if higher else "min" for name, higher in view.items() if higher is not None}

    def of(self, name: str) -> str | None:
        # A metric with a value for each class logs `name/0`, `name/1` and so on.
        return self.declared.get(name) or self.declared.get(name.rpartition("/")[0]) or metric_direction.of_name(name)


_SIDE = 512
"""A small matrix is enlarged to about this many pixels."""
_DARKEST = np.array([8, 48, 107])


def _array(matrix: Tensor) -> np.ndarray:
    if matrix.is_floating_point() and matrix.element_size() < 4:  # NumPy has no bfloat16.
        matrix = matrix.float()
    return matrix.numpy(force=True)


def _save_matrices(path: Path, matrices: Mapping[str, Tensor]) -> None:
    """Write them by name, for `numpy.load`."""
    path.parent.mkdir(exist_ok=True)
    with atomic_write(path) as file:
        np.savez_compressed(file, **{name: _array(each) for name, each in matrices.items()})  # type: ignore[arg-type]


def _heat_map(matrix: Tensor) -> bytes:
    """A PNG with a row for each index of the first axis, white at 0 and darkest at the largest magnitude."""
    from PIL import Image

    values = np.abs(np.nan_to_num(_array(matrix).reshape(len(matrix), -1).astype(np.float32), posinf=0, neginf=0))
    shades = values[..., None] / (values.max() or 1)
    image = Image.fromarray((255 + shades * (_DARKEST - 255)).astype(np.uint8))
    width, height = (side * max(_SIDE // side, 1) for side in image.size)
    content = io.BytesIO()
    image.resize((width, height), Image.Resampling.NEAREST).save(content, "PNG")
    return content.getvalue()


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
        for name, tracker in by_class_name(self._trackers).items():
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
