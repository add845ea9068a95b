"""A stream of samples. Replace it by your own: any Dataset, IterableDataset or generator function will do."""

import math
import random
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
        draw = random.Random(self.seed)
        for _ in range(self.size):
            arm, radius = draw.randrange(self.arms), draw.uniform(0.2, 2.0)
            angle = 2 * math.pi * arm / self.arms + 2 * radius + draw.gauss(0, self.noise)
            yield torch.tensor([radius * math.cos(angle), radius * math.sin(angle)]), arm
