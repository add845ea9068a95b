"""A small GAN on MNIST, to show two optimizers as phases and images in TensorBoard."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer

import xltrain as xt

from .mnist_data import MEAN, standardise


class Gan(xt.Task):
    """Fully connected networks with the non-saturating loss."""

    def __init__(self, latent: int = 64, hidden: int = 256) -> None:
        super().__init__()
        self.latent = latent
        self.generator = nn.Sequential(
            nn.Linear(latent, hidden),
            # Without these, the generator soon draws nothing but ones.
            nn.BatchNorm1d(hidden, track_running_stats=False),
            nn.LeakyReLU(0.2),
            nn.Linear(hidden, 2 * hidden),
            nn.BatchNorm1d(2 * hidden, track_running_stats=False),
            nn.LeakyReLU(0.2),
            nn.Linear(2 * hidden, 28 * 28),
            nn.Sigmoid(),
            nn.Unflatten(1, (1, 28, 28)),
        )
        self.discriminator = nn.Sequential(
            nn.Flatten(),
            nn.Linear(28 * 28, hidden),
            nn.LeakyReLU(0.2),
            nn.Dropout(0.3),
            nn.Linear(hidden, hidden // 2),
            nn.LeakyReLU(0.2),
            nn.Dropout(0.3),
            nn.Linear(hidden // 2, 1),
        )
        # Starting as dark as real digits spares the generator its first few hundred steps.
        nn.init.constant_(self.generator[4].bias, math.log(MEAN / (1 - MEAN)))  # type: ignore[arg-type]

    def optimizers(self, make: Callable[..., Optimizer]) -> list[xt.Phase]:
        return [
            xt.Phase("discriminator", make(self.discriminator.parameters()), self.discriminator_step),
            xt.Phase("generator", make(self.generator.parameters()), self.generator_step),
        ]

    def discriminator_step(self, batch: Sequence[Tensor]) -> xt.Out:
        with torch.no_grad():
            fakes = standardise(self.predict_step(batch))
        real, fake = self.discriminator(batch[0]), self.discriminator(fakes)
        accuracy = ((real > 0).float().mean() + (fake < 0).float().mean()) / 2
        return xt.Out(F.softplus(-real).mean() + F.softplus(fake).mean(), metrics={"accuracy": accuracy})

    def generator_step(self, batch: Sequence[Tensor]) -> Tensor:
        return F.softplus(-self.discriminator(standardise(self.predict_step(batch)))).mean()

    def predict_step(self, batch: Sequence[Tensor]) -> Tensor:
        """As many new images as the batch has, with brightness from 0 to 1."""
        count = len(batch[0])
        # Batch statistics need at least two.
        return self.generator(torch.randn(max(count, 2), self.latent, device=batch[0].device))[:count]


class SampleGrid(xt.Callback):
    """After each epoch, logs a grid of images drawn from the same noise."""

    def __init__(self, side: int = 8) -> None:
        self.side = side

    def on_epoch_end(self, run: xt.Run, ended_by: str) -> None:
        noise = torch.randn(self.side**2, run.task.latent, generator=torch.Generator().manual_seed(0))
        with torch.no_grad():
            images = run.task.generator(noise.to(run.device)).float().cpu()
        grid = images.reshape(self.side, self.side, 28, 28).permute(0, 2, 1, 3).reshape(1, self.side * 28, -1)
        run.writer.add_image("samples", grid, run.step)
