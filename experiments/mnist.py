"""Two small classifiers for MNIST."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional as F

import xltrain as xt


class Classifier(xt.Task):
    """Trains `net` on batches of images and labels."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, images: Tensor) -> Tensor:
        return self.net(images)

    def step(self, batch: Sequence[Tensor]) -> xt.Out:
        images, labels = batch
        logits = self(images)
        accuracy = (logits.argmax(dim=1) == labels).float().mean()
        return xt.Out(F.cross_entropy(logits, labels), metrics={"accuracy": accuracy})

    def predict_step(self, batch: Sequence[Tensor]) -> Tensor:
        return self(batch[0]).argmax(dim=1)


class Mlp(Classifier):
    """Fully connected layers: by default, 784-128-256-10."""

    def __init__(self, hidden: Sequence[int] = (128, 256), dropout: float = 0.0) -> None:
        widths = [28 * 28, *_sizes("model.hidden", hidden)]
        layers: list[nn.Module] = [nn.Flatten()]
        for before, after in pairwise(widths):
            # One entry either way, so that dropout can be changed on resuming without renaming the weights.
            layers += [nn.Linear(before, after), nn.Sequential(nn.ReLU(), _dropout(dropout)) if dropout else nn.ReLU()]
        super().__init__(nn.Sequential(*layers, nn.Linear(widths[-1], 10)))


class Cnn(Classifier):
    """A convolution and a pooling for each entry of `channels`, then one linear layer."""

    def __init__(self, channels: Sequence[int] = (16, 32), dropout: float = 0.1) -> None:
        widths = [1, *_sizes("model.channels", channels)]
        layers: list[nn.Module] = []
        side = 28
        for before, after in pairwise(widths):
            layers += [nn.Conv2d(before, after, 3, padding=1), nn.ReLU(), nn.MaxPool2d(min(side, 2))]
            side = max(side // 2, 1)
        super().__init__(nn.Sequential(*layers, nn.Flatten(), _dropout(dropout), nn.Linear(widths[-1] * side**2, 10)))


def _sizes(key: str, sizes: Sequence[int]) -> Sequence[int]:
    if not isinstance(sizes, list | tuple) or not all(type(size) is int and size > 0 for size in sizes):
        raise xt.ConfigError(f"{key}={sizes} must be a list of sizes above 0, one a layer. Try '{key}=[64,64]'.")
    return sizes


def _dropout(share: float) -> nn.Dropout:
    if not isinstance(share, int | float) or not 0 <= share < 1:
        raise xt.ConfigError(f"model.dropout={share} must be at least 0 and below 1. Try model.dropout=0.1.")
    return nn.Dropout(share)
