"""The Weights & Biases tracker. `wandb` is optional, so it is imported when the run starts."""

from __future__ import annotations

import html
import io
import os
from typing import Any

from xltrain.hooks import Run, Tracker
from xltrain.trackers import run_info

# W&B drops what is logged at or below a step that it has seen, as after a crash or in a test. That rule does
# not apply to a custom x axis.
_STEP = "xltrain/step"
_STATUS = "xltrain/status"
# W&B shows 255 as "killed".
_EXIT_CODES = {"completed": 0, "failed": 1, "interrupted": 255}


class WandB(Tracker):
    """Sends a run to Weights & Biases, as one run across resumes and tests. It needs the `wandb` extra.

    Args:
        project: By default `WANDB_PROJECT`, or else `xltrain`.
        name: By default, the end of the run folder's path.
        group: By default, the sweep that the run belongs to.
        options: Further arguments of `wandb.init`, such as `mode="offline"`, `entity` or `tags`.
    """

    def __init__(
        self, project: str | None = None, name: str | None = None, group: str | None = None, **options: Any
    ) -> None:
        run_info.require_installed("wandb")
        given: dict[str, Any] = {"project": project, "name": name, "group": group, **options}
        self._options = {key: value for key, value in given.items() if value is not None}
        self._run: Run | None = None
        self._wandb_run: Any = None

    def start(self, run: Run, run_id: str | None) -> str:
        """Open W&B's run `run_id` again, or a new one for `run`."""
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        defaults: dict[str, Any] = {
            "project": os.environ.get("WANDB_PROJECT", "xltrain"),
            "name": os.environ.get("WANDB_NAME", run_info.run_name(run)),
            "group": os.environ.get("WANDB_RUN_GROUP", run_info.sweep_name(run)),
            "dir": os.environ.get("WANDB_DIR", run.run_dir),
            "id": run_id,
            "resume": run_id and "allow",
            "reinit": "create_new",
            # The console has a progress bar, and error messages that may quote a secret.
            "settings": {"console": "off", "quiet": True},
        }
        self._run, self._wandb_run = run, wandb.init(**defaults | self._options)
        self._wandb_run.define_metric(_STEP, hidden=True)
        self._wandb_run.define_metric("*", step_metric=_STEP)
        return self._wandb_run.id

    def log_config(self, config: dict[str, Any]) -> None:
        """Set the run's `config`. A resumed run may have changed it."""
        self._wandb_run.config.update(config, allow_val_change=True)

    def log_scalars(self, scalars: dict[str, float], step: int) -> None:
        """Add a point at `step` to the curve of each of `scalars`."""
        self._wandb_run.log({**scalars, _STEP: step})

    def log_text(self, name: str, text: str, step: int) -> None:
        """Show `text` as it is, in a panel called `name`, at `step`."""
        import wandb

        page = io.StringIO(f"<pre>{html.escape(text)}</pre>")
        self._wandb_run.log({name: wandb.Html(page), _STEP: step})

    def log_image(self, name: str, image: bytes, step: int) -> None:
        """Show `image` in a panel called `name`, at `step`."""
        import wandb
        from PIL import Image

        media: Any
        if image.startswith(b"GIF"):
            media = wandb.Video(io.BytesIO(image), format="gif")
        else:
            media = wandb.Image(Image.open(io.BytesIO(image)))
        self._wandb_run.log({name: media, _STEP: step})

    def finish(self, status: str) -> None:
        """Close W&B's run, with `status` and the best checkpoint's metrics in its summary."""
        run, wandb_run, self._run, self._wandb_run = self._run, self._wandb_run, None, None
        assert run is not None
        status = run_info.final_status(run, status)
        try:
            wandb_run.summary.update({**run_info.best_metrics(run), _STATUS: status})
        finally:
            wandb_run.finish(exit_code=_EXIT_CODES[status])
