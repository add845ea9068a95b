"""The trackers that ship with xltrain."""

from xltrain.trackers._mlflow import MLflow
from xltrain.trackers._tensorboard import TensorBoard
from xltrain.trackers._wandb import WandB

__all__ = ["MLflow", "TensorBoard", "WandB"]
