"""Next-token prediction on packed batches, and a callback that shows what the model writes."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.optim import Optimizer

import xltrain as xt
from xltrain.data import Packed
from xltrain.experiments.lm import tokenizers
from xltrain.experiments.lm.gpt import Gpt


class LanguageModel(xt.Task):
    """A `Gpt` of that `width`, `layers`, `heads` and `dropout`. `tokenizer` is the data's: its name, or None."""

    def __init__(self, width: int, layers: int, heads: int, dropout: float = 0.0, tokenizer: str | None = None) -> None:
        super().__init__()
        if heads < 1 or width % (2 * heads):
            raise xt.ConfigError(f"model.width={width} must be a multiple of twice model.heads={heads}.")
        self.tokenizer = tokenizers.load(tokenizer)
        self.gpt = Gpt(self.tokenizer.size, width, layers, heads, dropout)

    def optimizers(self, make: Callable[..., Optimizer]) -> Optimizer:
        matrices = [weight for weight in self.parameters() if weight.ndim > 1]
        norms = [weight for weight in self.parameters() if weight.ndim == 1]
        return make([{"params": matrices}, {"params": norms, "weight_decay": 0.0}])

    def forward(self, tokens: Tensor, segments: Tensor, positions: Tensor) -> Tensor:
        return self.gpt(tokens, segments, positions)

    def step(self, batch: Packed) -> xt.Out:
        losses, counts = self._by_row(batch.tokens, batch.segments, batch.positions)
        return xt.Out(losses.sum() / counts.sum().clamp(min=1), weight=counts.sum())

    def eval_step(self, batch: Packed | Mapping[str, Any]) -> xt.Out:
        if isinstance(batch, Packed):
            return self.step(batch)
        losses, counts = self._by_row(batch["tokens"], batch["segments"], batch["positions"])
        metrics = {}
        for name, is_own in batch["corpora"].items():
            count = (counts * is_own).sum()
            metrics[f"{name}/loss"] = xt.Mean((losses * is_own).sum() / count.clamp(min=1), count)
        return xt.Out(losses.sum() / counts.sum().clamp(min=1), weight=counts.sum(), metrics=metrics)

    def finalize(self, metrics: dict[str, float]) -> dict[str, float]:
        figures = {}
        for name, loss in metrics.items():
            if name.rpartition("/")[2] == "loss":
                corpus = name.removesuffix("loss")
                figures[f"{corpus}perplexity"] = math.exp(min(loss, 700))
                if isinstance(self.tokenizer, tokenizers.Bytes):
                    figures[f"{corpus}bits_per_byte"] = loss / math.log(2)
        return figures

    def _by_row(self, tokens: Tensor, segments: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's summed loss, and its number of targets: the tokens that follow one of their own document."""
        logits = self(tokens[:, :-1], segments[:, :-1], positions[:, :-1])
        losses = F.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten(), reduction="none")
        is_target = ((segments[:, 1:] == segments[:, :-1]) & (segments[:, 1:] > 0)).float()
        return (losses.view_as(is_target) * is_target).sum(1), is_target.sum(1)


class Samples(xt.Callback):
    """After each validation, logs how the model carries on from each of `prompts`, for that many `tokens`."""

    def __init__(self, prompts: Sequence[str] = ("def ", "The "), tokens: int = 60, temperature: float = 0.8) -> None:
        if not prompts or not all(prompts) or temperature <= 0:
            raise xt.ConfigError("Samples needs prompts that are not empty, and a temperature above 0.")
        self.prompts = list(prompts)
        self.tokens = tokens
        self.temperature = temperature

    def on_eval_end(self, run: xt.Run, metrics: dict[str, float]) -> None:
        tokenizer = run.task.tokenizer
        texts = [list(tokenizer.encode(prompt)) for prompt in self.prompts]
        width = max(map(len, texts)) + self.tokens
        generator = torch.Generator().manual_seed(0)
        for _ in range(self.tokens):
            # Padding in front gives every call one shape, so that XLA compiles it once.
            tokens = torch.tensor([[0] * (width - len(text)) + text for text in texts])
            segments = torch.tensor([[0] * (width - len(text)) + [1] * len(text) for text in texts])
            inputs = [each.to(run.device) for each in (tokens, segments, segments.cumsum(1) - 1)]
            with torch.no_grad():
                logits = run.task(*inputs)[:, -1].float().cpu().nan_to_num()
            drawn = torch.multinomial((logits / self.temperature).softmax(1), 1, generator=generator)
            texts = [text + new for text, new in zip(texts, drawn.tolist(), strict=True)]
        for number, text in enumerate(texts):
            # TensorBoard reads Markdown, in which indented lines stay as they are.
            lines = "\n".join(tokenizer.decode(text).splitlines())
            run.writer.add_text(f"samples/{number}", textwrap.indent(lines, "    "), run.step)
