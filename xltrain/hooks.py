"""The hooks that a run calls, and the view of the run that they get."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

    from xltrain.engine._session import Session
    from xltrain.metrics import Mean, Sum


class Run:
    """The run in progress. The engine makes it; tasks and callbacks read it and make requests of it."""

    def __init__(self, session: Session, task: Any, device: torch.device, rank: int, world_size: int) -> None:
        self._session = session
        self.task = task
        self.device = device
        self.rank = rank
        self.world_size = world_size
        self.run_dir: Path | None = None
        self.optimizers: list[torch.optim.Optimizer] = []
        self.step = 0
        """How many steps are done."""
        self.epoch = 0
        """How many epochs are done."""
        self.total_steps: int | None = None
        self.stage = "train"
        """`train`, `val`, `test` or `predict`."""
        self.loader: str | None = None
        """The name of the loader being evaluated, if it has one."""

    @property
    def writer(self) -> Any:
        """TensorBoard's `SummaryWriter`. It does nothing off rank 0 or without a run folder."""
        return self._session.journal.writer

    def log(self, name: str, value: torch.Tensor | float | Mean | Sum) -> None:
        """Record a figure. Values given between two logs are averaged, over all processes."""
        self._session.note(name, value)

    def request_stop(self, reason: str = "requested") -> None:
        """End the run on all processes, within a step. `reason` goes into the summary."""
        self._session.request_stop(reason)

    def request_checkpoint(self) -> None:
        """Save a checkpoint, within a step."""
        self._session.request_checkpoint()


class Callback:
    """Hooks run on every process, in list order. Saving follows all of them."""

    def on_start(self, run: Run) -> None:
        """The task is on its device. A resumed run loads `state_dict` after this."""

    def on_epoch_start(self, run: Run) -> None:
        """An epoch begins. A run resumed in mid-epoch does not call this for that epoch again."""

    def on_before_update(self, run: Run) -> None:
        """The gradients are final: combined, weighted and clipped. Called once for each phase."""

    def on_step_end(self, run: Run) -> None:
        """The weights have been updated, and `run.step` counts this step."""

    def on_log(self, run: Run, metrics: dict[str, float]) -> None:
        """Training metrics since the last log, and whatever `run.log` was given."""

    def on_eval_start(self, run: Run) -> None:
        """A validation or a test begins."""

    def on_eval_end(self, run: Run, metrics: dict[str, float]) -> None:
        """A validation or a test has finished, on all of its loaders."""

    def on_epoch_end(self, run: Run, ended_by: str) -> None:
        """An epoch and its validation are over: by `length`, `steps`, `exhausted` or `stopped`."""

    def on_end(self, run: Run, error: BaseException | None) -> None:
        """The run is over, however it ended."""

    def state_dict(self) -> dict[str, Any]:
        """What checkpoints keep of this callback: tensors, arrays, numbers, strings and containers of them."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave."""
