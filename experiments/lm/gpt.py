"""A decoder-only transformer with rotary positions, whose tokens see only their own document."""

from __future__ import annotations

from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Gpt(nn.Module):
    """`layers` blocks of `width` features with `heads` heads, over a `vocabulary` of that many tokens."""

    tp_plan: ClassVar = {"blocks.*.mlp_in": "colwise", "blocks.*.mlp_out": "rowwise"}
    """What `parallel.tensor` splits. A part of the attention's one projection would not be some heads' features."""

    def __init__(self, vocabulary: int, width: int, layers: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList(Block(width, heads, dropout) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        for name, weight in self.named_parameters():
            if weight.ndim == 2:
                # The branches' outputs add up, so each starts smaller in a deeper model.
                shrink = (2 * layers) ** -0.5 if name.endswith("_out.weight") else 1.0
                nn.init.normal_(weight, std=0.55 * width**-0.5 * shrink)
        pairs = width // heads // 2
        self.frequencies: Tensor
        self.register_buffer("frequencies", 10_000 ** -(torch.arange(pairs) / pairs))

    def forward(self, tokens: Tensor, segments: Tensor, positions: Tensor) -> Tensor:
        """The logits of each next token. The arguments are a `Packed`'s."""
        places = torch.arange(tokens.shape[1], device=tokens.device)
        visible = (segments[:, :, None] == segments[:, None, :]) & (places[:, None] >= places)
        angles = positions[:, None, :, None] * self.frequencies
        cos, sin = angles.cos(), angles.sin()
        hidden = self.embedding(tokens)
        for block in self.blocks:
            hidden = block(hidden, visible[:, None], cos, sin)
        return F.linear(self.norm(hidden), self.embedding.weight)


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.attention_in = nn.Linear(width, 3 * width, bias=False)
        self.attention_out = nn.Linear(width, width, bias=False)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp_in = nn.Linear(width, 4 * width, bias=False)
        self.mlp_out = nn.Linear(4 * width, width, bias=False)
        self.dropout = nn.Dropout(dropout)

    def forward(self, hidden: Tensor, visible: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        rows, length, width = hidden.shape
        projected = self.attention_in(self.attention_norm(hidden)).view(rows, length, 3, self.heads, -1)
        query, key, value = projected.permute(2, 0, 3, 1, 4).unbind()
        mixed = F.scaled_dot_product_attention(_rotated(query, cos, sin), _rotated(key, cos, sin), value, visible)
        hidden = hidden + self.dropout(self.attention_out(mixed.transpose(1, 2).reshape(rows, length, width)))
        return hidden + self.dropout(self.mlp_out(F.gelu(self.mlp_in(self.mlp_norm(hidden)))))


def _rotated(features: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = features.chunk(2, -1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1).to(features.dtype)
