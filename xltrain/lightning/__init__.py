"""Trains a `LightningModule` as it is: `from xltrain.lightning import Trainer`. It uses xltrain's public API alone.

`trainer` turns each call into one of an `Engine`, on a `LightningTask` (`task`). That brings three callbacks, which
call Lightning's hooks: `loop`, `training` and `evaluation`. `state` is what modules see as `self.trainer`, with
its `strategy`. `log` is `self.log`, and `metrics` keeps what that is given.
Lightning itself is imported only when it is needed, under the name that the user's classes come from.
"""

from xltrain.lightning.data import dataloaders
from xltrain.lightning.hooks import is_datamodule, is_lightning_module
from xltrain.lightning.task import LightningTask
from xltrain.lightning.trainer import Trainer

__all__ = ["LightningTask", "Trainer", "dataloaders", "is_datamodule", "is_lightning_module"]
