"""A stream of samples. Replace it by your own: any Dataset, IterableDataset or generator function will do."""

import math
from collections.abc import Iterator

import torch
from torch.utils.data import IterableDataset


class Spirals(IterableDataset):
    """Points on interleaved spirals, each with the number of its arm.

    It needs no length and no code for workers or devices: xltrain sees that each sample is trained on once a pass.
    """

    def __init__(self, size: int, arms: int, noise: float, seed: int) -> None:
        self.size, self.arms, self.noise, self.seed = size, arms, noise, seed

    def __iter__(self) -> Iterator[tuple[torch.Tensor, int]]:
        generator = torch.Generator().manual_seed(self.seed)
        arm = torch.randint(self.arms, (self.size,), generator=generator)
        radius = 0.2 + 1.8 * torch.rand(self.size, generator=generator)
        angle = 2 * math.pi * arm / self.arms + 2 * radius + self.noise * torch.randn(self.size, generator=generator)
        points = torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1)
        yield from zip(points, arm.tolist(), strict=True)
