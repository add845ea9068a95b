"""The command line, and `xt.load`. Nothing that is needed for the help or for a config error imports torch.

Each package imports only those after it: `cli` parses the arguments, `sweep` makes many jobs of them, `launch` starts a
job's processes, `run` is what one process does, and `config` turns files and overrides into a checked `Job`.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from xltrain.app.cli.main import main

if TYPE_CHECKING:
    from torch import nn

__all__ = ["load", "main"]


def load(
    run: str | os.PathLike[str], checkpoint: str | os.PathLike[str] = "best", task: nn.Module | None = None
) -> Any:
    """A run's trained task or LightningModule, on the CPU and in `eval()` mode.

    Building the task runs the code that the run's config names, so load only runs that you trust.

    Args:
        run: A run folder or the URL of its copy; or a checkpoint, also Lightning's, which then takes the place of
            `"best"`.
        checkpoint: `"best"`, `"last"`, `"average"`, `"ema"` or a path.
        task: A task or a LightningModule to load the weights into. By default it is built from the run's config,
            which only a run from the command line has.
    """
    from xltrain.app.run.trained import load_trained_task

    return load_trained_task(run, checkpoint, task)
