"""`model=speech_ctc`: a convolutional recogniser, trained with CTC."""

from __future__ import annotations

import torch
from torch import nn

import xltrain as xt
from xltrain.data import Padded

from . import audio, short, text

STRIDE = 4


class Recogniser(xt.Task):
    """Gives a token or a blank for every `STRIDE` frames. No output depends on how far its batch is padded."""

    def __init__(self, width: int = 128, layers: int = 3, kernel: int = 7, dropout: float = 0.0) -> None:
        super().__init__()
        self.embed = nn.Linear(STRIDE * audio.BANDS, width)
        self.blocks = nn.ModuleList(_Block(width, kernel, dropout) for _ in range(layers))
        self.classify = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, text.TOKENS))

    def forward(self, frames: torch.Tensor, lengths: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Log-probabilities of shape (rows, outputs, tokens), and each row's number of outputs."""
        frames = nn.functional.pad(frames, (0, 0, 0, -frames.shape[1] % STRIDE))
        hidden = self.embed(frames.reshape(len(frames), -1, STRIDE * audio.BANDS))
        lengths = (lengths + STRIDE - 1) // STRIDE
        real = (torch.arange(hidden.shape[1], device=hidden.device) < lengths[:, None])[..., None]
        for block in self.blocks:
            hidden = block(hidden, real)
        return self.classify(hidden).float().log_softmax(-1), lengths

    def step(self, batch: Padded) -> xt.Out:
        loss, tokens = _ctc(batch, *self(batch.data["frames"], batch.lengths["frames"]))
        return xt.Out(loss, weight=tokens)

    def eval_step(self, batch: Padded) -> xt.Out:
        scores, lengths = self(batch.data["frames"], batch.lengths["frames"])
        loss, tokens = _ctc(batch, scores, lengths)
        return xt.Out(loss, weight=tokens, metrics={"error_rate": _error_rate(batch, scores, lengths)})

    def predict_step(self, batch: Padded) -> dict[int, str]:
        """The transcripts, by the samples' numbers: of a manifest, its lines."""
        heard = _transcripts(*self(batch.data["frames"], batch.lengths["frames"]))
        return dict(zip(batch.data["number"].tolist()[: batch.num_samples], heard, strict=False))


class _Block(nn.Module):
    def __init__(self, width: int, kernel: int, dropout: float) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.convolve = nn.Conv1d(width, width, kernel, padding=kernel // 2)
        self.dropout = nn.Dropout(dropout)

    def forward(self, hidden: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
        mixed = self.convolve((self.norm(hidden) * real).transpose(1, 2)).transpose(1, 2)
        return hidden + self.dropout(mixed.relu())


def _stays_on_device(targets: torch.Tensor) -> bool:
    return targets.device.type == "xla" and targets.shape[1] <= short.MOST_TOKENS


def _ctc(batch: Padded, scores: torch.Tensor, lengths: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The loss per token, and the number of tokens."""
    targets, target_lengths = batch.data["tokens"], batch.lengths["tokens"]
    if _stays_on_device(targets):
        with torch.autocast(scores.device.type, enabled=False):
            losses = short.ctc_loss(scores, lengths, targets, target_lengths)
    else:
        losses = nn.functional.ctc_loss(
            scores.transpose(0, 1), targets, lengths.clamp(min=1), target_lengths, blank=text.BLANK, reduction="none"
        )
    tokens = target_lengths.sum()
    return (losses * batch.mask).sum() / tokens.clamp(min=1), tokens


def _error_rate(batch: Padded, scores: torch.Tensor, lengths: torch.Tensor) -> xt.Mean:
    """Edits per character."""
    targets, target_lengths = batch.data["tokens"], batch.lengths["tokens"]
    if _stays_on_device(targets):
        tokens = target_lengths.sum().clamp(min=1)
        return xt.Mean(short.edit_distance(scores.argmax(-1), lengths, targets, target_lengths).sum() / tokens, tokens)
    said = [text.decode(row) for row in _unpadded(targets, target_lengths)]
    characters = max(sum(map(len, said)), 1)
    return xt.Mean(sum(map(text.edit_distance, said, _transcripts(scores, lengths))) / characters, characters)


def _transcripts(scores: torch.Tensor, lengths: torch.Tensor) -> list[str]:
    return [text.decode(text.collapse(row)) for row in _unpadded(scores.argmax(-1), lengths)]


def _unpadded(rows: torch.Tensor, lengths: torch.Tensor) -> list[list[int]]:
    return [row[:length] for row, length in zip(rows.cpu().tolist(), lengths.cpu().tolist(), strict=True)]
