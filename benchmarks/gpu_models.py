"""The models and batches of the GPU workloads. Each function takes `small`, for a smoke run."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks import work

Batch = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Job:
    """How to make a classifier and one of its batches, and how it is trained."""

    model: Callable[[], nn.Module]
    batch: Callable[[], Batch]
    bf16: bool = True
    clip: float | None = None


def _convolution(inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    """ResNet's basic block. One that widens also halves the image."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(
            _convolution(inputs, outputs, 3, stride), nn.ReLU(inplace=True), _convolution(outputs, outputs, 3, 1)
        )
        self.shortcut: nn.Module = nn.Identity()
        if stride > 1:
            self.shortcut = _convolution(inputs, outputs, 1, stride)

    def forward(self, images: Tensor) -> Tensor:
        return (self.body(images) + self.shortcut(images)).relu_()


def _resnet18(width: int) -> nn.Module:
    widths = [width * factor for factor in (1, 1, 1, 2, 2, 4, 4, 8, 8)]
    return nn.Sequential(
        _convolution(3, width, 7, 2),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(3, 2, 1),
        *map(Residual, widths[:-1], widths[1:]),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(widths[-1], 10),
    )


class CausalLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, hidden: Tensor) -> Tensor:
        query, key, value = self.project(hidden).unflatten(2, (-1, 64)).transpose(1, 2).chunk(3, dim=1)
        heads = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.mix(heads.transpose(1, 2).flatten(2))
        return hidden + self.feed_forward(hidden)


class Embeddings(nn.Module):
    def __init__(self, tokens: int, length: int, width: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(tokens, width)
        self.places = nn.Parameter(torch.zeros(length, width))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.tokens(tokens) + self.places


def _gpt(tokens: int, length: int, width: int, layers: int) -> nn.Module:
    return nn.Sequential(
        Embeddings(tokens, length, width),
        *[CausalLayer(width) for _ in range(layers)],
        nn.LayerNorm(width),
        nn.Linear(width, tokens, bias=False),
        nn.Flatten(0, 1),
    )


class Bert(nn.Module):
    """BERT's encoder from torch's layers, with two classes read from the first token."""

    def __init__(self, tokens: int, length: int, width: int, layers: int) -> None:
        super().__init__()
        layer = partial(nn.TransformerEncoderLayer, width, width // 64, 4 * width, activation="gelu", batch_first=True)
        self.embed = nn.Sequential(Embeddings(tokens, length, width), nn.LayerNorm(width), nn.Dropout(0.1))
        self.layers = nn.Sequential(*[layer() for _ in range(layers)])
        self.classify = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Dropout(0.1), nn.Linear(width, 2))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.classify(self.layers(self.embed(tokens))[:, 0])


def _floats(rows: int, *shape: int) -> Batch:
    return torch.randn(rows, *shape), torch.randint(10, (rows,))


def _tokens(tokens: int, rows: int, length: int, classes: int, targets: int) -> Batch:
    return torch.randint(tokens, (rows, length)), torch.randint(classes, (targets,))


def mlp(small: bool) -> Job:
    return Job(work.mlp, partial(_floats, 64, 784), bf16=False)


def resnet(small: bool, side: int = 32) -> Job:
    if small:
        return Job(partial(_resnet18, 2), partial(_floats, 4, 3, 32, 32), bf16=False)
    return Job(partial(_resnet18, 64), partial(_floats, 128, 3, side, side))


def gpt(small: bool) -> Job:
    tokens, rows, length, width, layers = (64, 2, 8, 64, 1) if small else (8192, 32, 256, 256, 4)
    batch = partial(_tokens, tokens, rows, length, tokens, rows * length)
    return Job(partial(_gpt, tokens, length, width, layers), batch, clip=1.0)


def bert(small: bool) -> Job:
    tokens, rows, length, width, layers = (64, 2, 8, 64, 1) if small else (30522, 32, 128, 768, 12)
    return Job(partial(Bert, tokens, length, width, layers), partial(_tokens, tokens, rows, length, 2, rows), clip=1.0)


def wide(small: bool) -> Job:
    """400M parameters, in a step that takes milliseconds."""
    width = 16 if small else 4096
    return Job(lambda: nn.Sequential(*[nn.Linear(width, width) for _ in range(24)]), partial(_floats, 64, width))


JOBS: dict[str, Callable[[bool], Job]] = {
    "mlp": mlp,
    "resnet": resnet,
    "large_images": partial(resnet, side=224),
    "gpt": gpt,
    "bert": bert,
    "wide": wide,
}
