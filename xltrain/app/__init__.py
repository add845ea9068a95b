"""The command line. Nothing that it needs for help or for a config error imports torch.

Each part imports only those after it: `cli` reads the arguments, `sweep` makes many jobs of them, `launch` starts a
job's processes, `run` is what one process does, and `config` turns files and overrides into a checked job.
"""

from xltrain.app._load import load
from xltrain.app.cli._main import main

__all__ = ["load", "main"]
