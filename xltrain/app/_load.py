"""`xt.load`. It is here because it builds a task from a run's config."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from xltrain.task import Task


def load(run: str | os.PathLike[str], checkpoint: str | os.PathLike[str] = "best", task: Task | None = None) -> Task:
    """A run's trained task, on the CPU and in `eval()` mode.

    Building the task runs the code that the run's config names, so load only runs that you trust.

    Args:
        run: A run folder or the URL of its copy; or a checkpoint, which then takes the place of `"best"`.
        checkpoint: `"best"`, `"last"`, `"average"` or a path.
        task: A task to load the weights into. By default it is built from the run's config, which only a run from
            the command line has.
    """
    from xltrain.app.run import _trained

    return _trained.load(run, checkpoint, task)
