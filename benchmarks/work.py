"""The models and data that all contenders train. `size` scales the length of a pass; 1 is all of it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

MNIST_IMAGES = 55_000
MNIST_BATCH = 64


@dataclass(frozen=True)
class Work:
    """A classifier, its batches of inputs and targets, and how to train it."""

    model: nn.Module
    batches: Iterable[Any]
    optimizer: Callable[..., torch.optim.Optimizer]
    probe: tuple[Tensor, Tensor]
    """A batch on which to compare the trained models."""
    device: str = "cpu"
    bf16: bool = False
    compile: str | None = None

    def loss_meter(self) -> Callable[[], dict[str, float]]:
        """A function that gives the model's present loss on the probe, and leaves the model on its device."""
        spare = copy.deepcopy(self.model)
        inputs, targets = self.probe

        def measure() -> dict[str, float]:
            spare.load_state_dict({name: value.cpu() for name, value in self.model.state_dict().items()})
            with torch.no_grad():
                return {"loss": float(nn.functional.cross_entropy(spare(inputs), targets))}

        return measure


class Ready:
    """Batches that are made already. Not a list, which Lightning would take for a list of loaders."""

    def __init__(self, batches: list[Any]) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[Any]:
        return iter(self._batches)

    def __len__(self) -> int:
        return len(self._batches)


class SampleStream(IterableDataset[tuple[Tensor, Tensor]]):
    def __init__(self, inputs: Tensor, targets: Tensor) -> None:
        self._inputs, self._targets = inputs, targets

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        for index in range(len(self._inputs)):
            yield self._inputs[index], self._targets[index]


class Gathered:
    """Shuffled batches by one indexing each, as one would write it by hand."""

    def __init__(self, inputs: Tensor, targets: Tensor) -> None:
        self._inputs, self._targets = inputs, targets

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        for rows in torch.randperm(len(self._inputs)).split(MNIST_BATCH):
            yield self._inputs.index_select(0, rows), self._targets.index_select(0, rows)


class Transformer(nn.Module):
    """A causal language model of 4 layers."""

    def __init__(self, tokens: int, length: int, width: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(tokens, width)
        self.places = nn.Parameter(torch.zeros(length, width))
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True, norm_first=True)
        self.layers = nn.TransformerEncoder(layer, 4, nn.LayerNorm(width), enable_nested_tensor=False)
        self.classify = nn.Linear(width, tokens)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(length))

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.layers(self.embed(tokens) + self.places, self.mask, is_causal=True)
        return self.classify(hidden).transpose(1, 2)


def mlp() -> nn.Module:
    return nn.Sequential(
        nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 10)
    )


@cache
def mnist(size: float) -> tuple[Tensor, Tensor]:
    """The bundled tenth of MNIST, ten times over, which is the work of the whole and needs no download."""
    from xltrain.experiments.mnist_data import sample

    dataset = sample("train")
    images, labels = next(iter(DataLoader(dataset, batch_size=len(dataset))))
    rows = torch.arange(round(MNIST_IMAGES * size)) % len(images)
    return images[rows], labels[rows]


def tiny(size: float) -> Work:
    steps = round(10_000 * size)
    inputs, targets = torch.randn(steps, 8, 16), torch.randint(4, (steps, 8))
    batches = [(x.clone(), y.clone()) for x, y in zip(inputs, targets, strict=True)]
    return Work(nn.Linear(16, 4), Ready(batches), partial(torch.optim.SGD, lr=0.01), batches[0])


def mnist_stream(size: float) -> Work:
    model = mlp()  # First, so that its weights don't depend on whether the images are cached.
    images, labels = mnist(size)
    loader = DataLoader(SampleStream(images, labels), batch_size=MNIST_BATCH)
    return Work(model, loader, partial(torch.optim.Adam, lr=1e-3), (images[:1000], labels[:1000]))


def mnist_indexed(size: float) -> Work:
    work = mnist_stream(size)
    return replace(work, batches=DataLoader(TensorDataset(*mnist(size)), batch_size=MNIST_BATCH, shuffle=True))


def mnist_gathered(size: float) -> Work:
    return replace(mnist_stream(size), batches=Gathered(*mnist(size)))


def mnist_ready(size: float) -> Work:
    """Full batches that are made already, so that only the step is timed."""
    work = mnist_stream(size)
    batches = [batch for batch in work.batches if len(batch[0]) == MNIST_BATCH]
    return replace(work, batches=Ready(batches))


def small_layers(size: float) -> Work:
    """Many small operators, as a real model's are to a TPU."""
    layers = [nn.TransformerEncoderLayer(32, 2, 64, 0.1, batch_first=True, norm_first=True) for _ in range(6)]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(256, 10))
    batches = [(torch.randn(8, 8, 32), torch.randint(10, (8,))) for _ in range(max(8, round(1000 * size)))]
    return Work(model, Ready(batches), partial(torch.optim.AdamW, lr=1e-3), batches[0])


class Gpt2(nn.Module):
    """Hugging Face's, with 2 layers of width 32."""

    def __init__(self) -> None:
        from transformers import GPT2Config, GPT2LMHeadModel

        super().__init__()
        config = GPT2Config(
            vocab_size=128, n_positions=16, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
        )
        self.model = GPT2LMHeadModel(config)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(tokens).logits.flatten(0, 1)


def tiny_gpt2(size: float) -> Work:
    model, texts = Gpt2(), torch.randint(128, (max(8, round(1000 * size)), 8, 17))
    batches = [(each[:, :-1].clone(), each[:, 1:].flatten()) for each in texts]
    return Work(model, Ready(batches), partial(torch.optim.AdamW, lr=1e-3), batches[0])


def language(size: float) -> Work:
    steps, (rows, length, width) = max(2, round(300 * size)), (32, 256, 256) if size > 0.05 else (2, 16, 32)
    model = Transformer(8192, length, width)
    batches = [(each[:, :-1].clone(), each[:, 1:].clone()) for each in torch.randint(8192, (steps, rows, length + 1))]
    return Work(model, Ready(batches), partial(torch.optim.AdamW, lr=3e-4), batches[0], bf16=True)


def build(name: str, size: float, **changes: Any) -> Work:
    """The named work, with the same first weights every time."""
    makers = (tiny, mnist_stream, mnist_indexed, mnist_gathered, mnist_ready, small_layers, tiny_gpt2, language)
    torch.manual_seed(0)
    return replace({make.__name__: make for make in makers}[name](size), **changes)
