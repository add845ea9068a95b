"""The trackers that ship with xltrain."""

from xltrain.trackers.mlflow import MLflow
from xltrain.trackers.tensorboard import TensorBoard
from xltrain.trackers.wandb import WandB

__all__ = ["MLflow", "TensorBoard", "WandB"]
