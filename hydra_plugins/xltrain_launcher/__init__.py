"""xltrain's launcher, in the package where Hydra requires it. Every Hydra program imports this, so it loads little."""

from collections.abc import Sequence
from typing import Any

from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher


class ProcessLauncher(Launcher):
    """Runs each job of an xltrain sweep in a process of its own, `n_jobs` at a time."""

    def __init__(self, n_jobs: int = 1) -> None:
        from xltrain.app.sweep.pool import JobPool

        self.pool = JobPool(n_jobs)

    def setup(self, **parts: Any) -> None:
        self.pool.setup(**parts)

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        return self.pool.launch(job_overrides, initial_job_idx)
