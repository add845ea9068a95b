"""MNIST as a dataset or as a stream: the bundled tenth, or the whole."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset, TensorDataset

import xltrain as xt

from . import mnist_files

MEAN, STD = 0.1307, 0.3081
SAMPLE = Path(__file__).with_name("mnist_sample")


class NaiveStream(IterableDataset):
    """Has no length and knows nothing of workers or ranks: whoever iterates it gets every sample."""

    def __init__(self, images: Tensor, labels: Tensor, shuffle: bool) -> None:
        self.images = images
        self.labels = labels.tolist()
        self.shuffle = shuffle

    def __iter__(self) -> Iterator[tuple[Tensor, int]]:
        count = len(self.labels)
        for index in torch.randperm(count).tolist() if self.shuffle else range(count):
            yield self.images[index], self.labels[index]


def sample(split: str, stream: bool = False) -> Dataset:
    """The bundled tenth: 5,500 training, 500 validation or 1,000 test images."""
    _say_how_to_get_the_whole()
    return _dataset(SAMPLE, split, stream, mirrors=())


def whole(split: str, root: str, stream: bool = False, mirrors: Sequence[str] = ()) -> Dataset:
    """55,000 training, 5,000 validation or 10,000 test images. Files that `root` lacks come from `mirrors`."""
    return _dataset(Path(str(root)).expanduser(), split, stream, mirrors)


def standardise(pixels: Tensor) -> Tensor:
    """From brightness between 0 and 1 to the training set's mean 0 and variance 1."""
    return (pixels - MEAN) / STD


def _dataset(root: Path, split: str, stream: bool, mirrors: Sequence[str]) -> Dataset:
    if split not in ("train", "val", "test"):
        raise xt.ConfigError(f"split={split} is not one of MNIST's. Use train, val or test.")
    images, labels = mnist_files.load(root, "t10k" if split == "test" else "train", mirrors)
    # The last twelfth of the training file is held out for validation.
    cut = len(labels) - len(labels) // 12
    rows = {"train": slice(cut), "val": slice(cut, None), "test": slice(None)}[split]
    images = images[rows].unsqueeze(1).float().div_(255).sub_(MEAN).div_(STD)
    labels = labels[rows].long()
    return NaiveStream(images, labels, shuffle=split == "train") if stream else TensorDataset(images, labels)


@functools.cache
def _say_how_to_get_the_whole() -> None:
    if os.environ.get("RANK", "0") == "0":
        print("This is a bundled tenth of MNIST. For the whole, add: dataset=mnist dataset.root=data/mnist", flush=True)
