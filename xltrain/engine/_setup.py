"""An engine's checked arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from xltrain.accel import Accelerator
from xltrain.distributed._launch import Launch
from xltrain.epochs._policies import Policy
from xltrain.hooks import Callback, Run, Tracker
from xltrain.settings import Fsdp, Settings
from xltrain.task import Schedule


@dataclass(frozen=True, kw_only=True)
class Setup:
    accel: Accelerator
    launch: Launch
    fsdp: Fsdp | None
    settings: Settings
    policy: Policy | None
    optimizer: Callable[..., Optimizer]
    schedule: Schedule | None
    callbacks: Sequence[Callback]
    trackers: Sequence[Tracker]
    open_writer: Callable[[Run, Tracker], Any]
    """Makes `run.writer`, given a tracker for it to pass things on to."""
    writers_tracker: Tracker
    """The tracker that has what that writer is given without being passed it."""
    run_dir: Path | None
    keep: int
    """How many recent checkpoints stay in the remote copy."""
    config: dict[str, Any] | None
    tracked_config: dict[str, Any] | None
