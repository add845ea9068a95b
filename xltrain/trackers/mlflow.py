"""The MLflow tracker. `mlflow` is optional, so it is imported when the run starts."""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from xltrain.hooks import Run, Tracker
from xltrain.trackers import run_info

_STATUSES = {"completed": "FINISHED", "failed": "FAILED", "interrupted": "KILLED"}
# Metrics are buffered, since each request is a round trip on the training thread.
_FLUSH_INTERVAL_SECONDS = 10.0
_LOCK_TIMEOUT_SECONDS = 300.0
# MLflow's limits.
_MAX_KEY_LENGTH = 250
_MAX_VALUE_LENGTH = 6000


class MLflow(Tracker):
    """Sends a run to MLflow, where its resumes and later `mode=test` commands continue it. Needs the `mlflow` extra.

    Args:
        experiment: The experiment's name, created if missing. By default `MLFLOW_EXPERIMENT_NAME`, or else `xltrain`.
        uri: The server or store, such as `sqlite:///mlflow.db`. By default, MLflow's own choice.
        name: The run's name. By default, the end of the run folder's path.
        tags: Set when the run is created. A sweep's job also gets the tag `group`, with the sweep's name.
    """

    def __init__(
        self,
        experiment: str | None = None,
        uri: str | None = None,
        name: str | None = None,
        tags: Mapping[str, Any] | None = None,
    ) -> None:
        run_info.require_installed("mlflow")
        self._experiment = experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME", "xltrain")
        self._uri = uri
        self._name = name
        self._tags = dict(tags or {})
        self._run: Run | None = None
        self._client: Any = None
        self._run_id = ""
        self._buffer: list[Any] = []
        self._flush_at = 0.0

    def start(self, run: Run, run_id: str | None) -> str:
        """Reopen the MLflow run `run_id`, or create one for `run` if that is None. Returns the MLflow run's id."""
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        from mlflow import MlflowClient, get_tracking_uri

        with _sqlite_lock(self._uri or get_tracking_uri()):
            self._run, self._client = run, MlflowClient(self._uri)
        self._buffer, self._flush_at = [], time.monotonic() + _FLUSH_INTERVAL_SECONDS
        if run_id is None:
            given = {"group": run_info.sweep_name(run), **self._tags}
            tags = {str(key): str(value) for key, value in given.items() if value is not None}
            made = self._client.create_run(
                self._experiment_id(), tags=tags, run_name=self._name or run_info.run_name(run)
            )
            self._run_id = made.info.run_id
        else:
            self._run_id = run_id
            self._client.update_run(run_id, status="RUNNING")
        return self._run_id

    def log_config(self, config: dict[str, Any]) -> None:
        """Log `config` as params. Those are immutable, so a value that a resume changes is the tag `resumed.<key>`."""
        from mlflow.entities import Param, RunTag

        logged, params = self._client.get_run(self._run_id).data, _flat_params(config)
        new = [Param(key, value) for key, value in params.items() if key not in logged.params]
        tags = [
            RunTag(_valid_key(f"resumed.{key}"), value)
            for key, value in params.items()
            if logged.params.get(key, value) != value or f"resumed.{key}" in logged.tags
        ]
        self._client.log_batch(self._run_id, params=new, tags=tags)

    def log_scalars(self, scalars: dict[str, float], step: int) -> None:
        """Add a point at `step` to the curve of each of `scalars`. They are sent every few seconds."""
        from mlflow.entities import Metric

        now = time.time_ns() // 10**6
        self._buffer += [Metric(_valid_key(name), float(value), now, step) for name, value in scalars.items()]
        if time.monotonic() >= self._flush_at:
            self.flush()

    def log_text(self, name: str, text: str, step: int) -> None:
        """Log `text` as the artifact `<name>/<step>.md`."""
        self._log_file(name, f"{step:09}.md", text.encode(errors="backslashreplace"))

    def log_image(self, name: str, image: bytes, step: int) -> None:
        """Log `image` as the artifact `<name>/<step>.png`, or `.gif`."""
        suffix = "gif" if image.startswith(b"GIF") else "png"
        self._log_file(name, f"{step:09}.{suffix}", image)

    def flush(self) -> None:
        """Send the buffered metrics."""
        points, self._buffer = self._buffer, []
        try:
            if points:
                self._client.log_batch(self._run_id, metrics=points)
        finally:
            self._flush_at = time.monotonic() + _FLUSH_INTERVAL_SECONDS

    def finish(self, status: str) -> None:
        """Log the best checkpoint's metrics, and end the MLflow run with `status`."""
        run, self._run = self._run, None
        assert run is not None
        try:
            self.log_scalars(run_info.best_metrics(run), run.step)
            self.flush()
        finally:
            self._client.set_terminated(self._run_id, _STATUSES[run_info.final_status(run, status)])

    def _experiment_id(self) -> str:
        from mlflow.exceptions import MlflowException

        if self._client.get_experiment_by_name(self._experiment) is None:
            try:
                return self._client.create_experiment(self._experiment)
            except MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":  # Another job of the sweep was quicker.
                    raise
        return self._client.get_experiment_by_name(self._experiment).experiment_id

    def _log_file(self, folder: str, name: str, content: bytes) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            file = Path(scratch, name)
            file.write_bytes(content)
            self._client.log_artifact(self._run_id, str(file), _valid_key(folder))


def _valid_key(name: str) -> str:
    """`name`, cut to MLflow's limit, with `_` for the characters it refuses and for path parts such as `..`."""
    parts = re.sub(r"[^\w\-. /]", "_", name)[:_MAX_KEY_LENGTH].split("/")
    return "/".join(re.sub(r"^\.*$|^\.\.", "_", part) for part in parts)


def _flat_params(config: Mapping[Any, Any], prefix: str = "") -> dict[str, str]:
    flat: dict[str, str] = {}
    for key, value in config.items():
        if isinstance(value, Mapping):
            flat |= _flat_params(value, f"{prefix}{key}.")
        else:
            flat[_valid_key(f"{prefix}{key}")] = str(value)[:_MAX_VALUE_LENGTH]
    return flat


def _sqlite_lock(uri: str) -> contextlib.AbstractContextManager[Any]:
    """Opening a new SQLite store makes its tables, which fails if another job of a sweep is doing so too."""
    match = re.match(r"sqlite(?:\+\w+)?:///([^?]+)", str(uri))
    if match is None or match[1] == ":memory:":
        return contextlib.nullcontext()
    from filelock import FileLock

    return FileLock(f"{match[1]}.lock", timeout=_LOCK_TIMEOUT_SECONDS)
