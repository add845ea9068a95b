"""Train PyTorch models on any loader, on TPU/XLA, GPU and CPU.

Names load on first use, so that the command line can answer without importing torch.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from xltrain.api import Engine as Engine
    from xltrain.app import load as load
    from xltrain.data import Data as Data
    from xltrain.epochs import Exhaust as Exhaust
    from xltrain.epochs import Length as Length
    from xltrain.epochs import Steps as Steps
    from xltrain.errors import CheckpointError as CheckpointError
    from xltrain.errors import ConfigError as ConfigError
    from xltrain.errors import DataError as DataError
    from xltrain.errors import Interrupted as Interrupted
    from xltrain.errors import NonFiniteError as NonFiniteError
    from xltrain.errors import PeerError as PeerError
    from xltrain.errors import StallError as StallError
    from xltrain.errors import XltrainError as XltrainError
    from xltrain.errors import XltrainWarning as XltrainWarning
    from xltrain.hooks import Callback as Callback
    from xltrain.hooks import EpochProgress as EpochProgress
    from xltrain.hooks import Run as Run
    from xltrain.hooks import Snapshot as Snapshot
    from xltrain.hooks import Tracker as Tracker
    from xltrain.metrics import Cat as Cat
    from xltrain.metrics import Mean as Mean
    from xltrain.metrics import Sum as Sum
    from xltrain.settings import Fsdp as Fsdp
    from xltrain.storage.records import Result as Result
    from xltrain.task import Out as Out
    from xltrain.task import Phase as Phase
    from xltrain.task import Schedule as Schedule
    from xltrain.task import Task as Task

__version__ = "0.2.0"

_NAMES = {
    "api": "Engine",
    "app": "load",
    "data": "Data",
    "epochs": "Exhaust Length Steps",
    "errors": "CheckpointError ConfigError DataError Interrupted NonFiniteError PeerError StallError "
    "XltrainError XltrainWarning",
    "hooks": "Callback EpochProgress Run Snapshot Tracker",
    "metrics": "Cat Mean Sum",
    "storage.records": "Result",
    "settings": "Fsdp",
    "task": "Out Phase Schedule Task",
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names.split()}
_MODULES = ("accel", "callbacks", "checkpoint", "data", "lightning", "optim", "schedules", "trackers")

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"xltrain.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'xltrain' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"xltrain.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, *_MODULES]
