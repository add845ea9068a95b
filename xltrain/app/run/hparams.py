"""A run's row in TensorBoard's HParams tab: its settings, its status and its final metrics.

TensorBoard keeps the first settings that it reads for a run, so the row is an event file of its own, which is replaced
whenever the run ends. No list of columns is written: TensorBoard would apply one run's list to all the others, and
without one it takes the columns from every run.
"""

from __future__ import annotations

import contextlib
import json
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from xltrain.app.config.job import Job
from xltrain.app.config.keys import flatten
from xltrain.app.run.summary import result_metrics, run_result, step_columns
from xltrain.storage.files import atomic_write
from xltrain.storage.records import Result
from xltrain.storage.run_folder import RunFolder

# The tab opens on the first metrics by name, and a capital sorts before the curves.
_FINAL = "Final"
_SHOWN_PREFIXES = ("best/val/", "val/", "test/")
# These keys describe one command, and not the run.
_COMMAND_KEYS = ("mode", "resume", "checkpoint", "objective", "direction")


def write_hparams(job: Job) -> None:
    """Write the run's row, replacing any earlier one. A write error is no reason to fail a run that has ended."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    result = run_result(job.folder)
    if result is None:
        return
    now = time.time()
    events = [Event(wall_time=now, file_version="brain.Event:2")]
    events += [Event(wall_time=now, step=result.steps, summary=each) for each in _summaries(job, result)]
    folder = RunFolder(job.folder).tensorboard
    with contextlib.suppress(OSError):
        folder.mkdir(exist_ok=True)
        remove_hparams(job.folder)
        with atomic_write(folder / f"events.out.tfevents.{int(now):010}.{RunFolder.HPARAMS_SUFFIX}") as file:
            writer = RecordWriter(file)
            for event in events:
                writer.write(event.SerializeToString())


def remove_hparams(folder: Path) -> None:
    """Remove the run's row, which no longer holds once the run starts again."""
    for path in RunFolder(folder).tensorboard.glob(f"*.{RunFolder.HPARAMS_SUFFIX}"):
        path.unlink(missing_ok=True)


def _summaries(job: Job, result: Result) -> Iterator[Any]:
    """The records of the HParams plugin: the settings, the status, and then the final metrics."""
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.plugins.hparams import api_pb2, metadata, plugin_data_pb2

    def record(tag: str, **content: Any) -> Any:
        data = plugin_data_pb2.HParamsPluginData(**content)
        return Summary(value=[Summary.Value(tag=tag, metadata=metadata.create_summary_metadata(data))])

    status = result.status
    start = plugin_data_pb2.SessionStartInfo(start_time_secs=time.time() - result.seconds)
    for name, value in (_hparams(job) | {"status": status}).items():
        if isinstance(value, str):
            start.hparams[name].string_value = value
        else:
            start.hparams[name].number_value = value
    yield record(metadata.SESSION_START_INFO_TAG, session_start_info=start)

    code = {"completed": api_pb2.STATUS_SUCCESS, "failed": api_pb2.STATUS_FAILURE}.get(status, api_pb2.STATUS_UNKNOWN)
    end = plugin_data_pb2.SessionEndInfo(status=code, end_time_secs=time.time())
    yield record(metadata.SESSION_END_INFO_TAG, session_end_info=end)

    # What an unfinished run last logged is on its curves, and must not pass for a result.
    if status == "completed":
        metrics = result_metrics(result)
        names = [name for name in metrics if name == job.config.objective or name.startswith(_SHOWN_PREFIXES)]
        # Named to sort after the metrics, as the tab opens on five columns.
        steps = {f"weights_{name}": step for name, step in step_columns(result, names).items()}
        steps["steps"] = result.steps
        for name, number in (steps | {name: metrics[name] for name in names}).items():
            if number is not None:
                yield Summary(value=[Summary.Value(tag=f"{_FINAL}/{name}", simple_value=number)])


def _hparams(job: Job) -> dict[str, str | float]:
    """Each group's option and every key that is set. Unresolved, so that `${oc.env:TOKEN}` stays a secret."""
    values = {key: value for key, value in flatten(job.unresolved).items() if key not in _COMMAND_KEYS}
    for group, option in job.choices.items():
        if values.get(f"{group}.name") == option:
            values.pop(f"{group}.name", None)
    return {key: _hparam_value(value) for key, value in (job.choices | values).items() if value is not None}


def _hparam_value(value: Any) -> str | float:
    if isinstance(value, str):
        return value
    if isinstance(value, (int, float)) and not isinstance(value, bool) and math.isfinite(value):
        return value
    return json.dumps(value, default=str)
