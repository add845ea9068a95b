"""The model, and what one batch means for it."""

import torch
from torch import nn

import xltrain as xt


class Classifier(xt.Task):
    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(2, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, classes)
        )

    def forward(self, points: torch.Tensor) -> torch.Tensor:
        return self.layers(points)

    def step(self, batch: list[torch.Tensor]) -> xt.Out:
        """Serves training, validation and test. The batch is already on the device."""
        points, labels = batch
        logits = self(points)
        accuracy = (logits.argmax(-1) == labels).float().mean()
        return xt.Out(nn.functional.cross_entropy(logits, labels), metrics={"accuracy": accuracy})

    def predict_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return self(batch[0]).argmax(-1)
