"""`-m`: sweeps, on Hydra's sweeper and launcher interfaces.

A sweeper (Hydra's grid, Optuna) proposes jobs to `Dispatcher`, which finds each one's folder in the `Ledger` and hands
the unfinished ones to the launcher (`Pool`, submitit). Under any launcher a job runs as an `Attempt`, a child process.
"""

from xltrain.app.sweep._main import main
from xltrain.app.sweep._pool import Pool

__all__ = ["Pool", "main"]
