"""Transcripts as tokens. A token is a UTF-8 byte, so every language works without a vocabulary file."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby, pairwise

BLANK = 0
TOKENS = 257


def encode(text: str) -> list[int]:
    return [byte + 1 for byte in text.encode()]


def decode(tokens: Sequence[int]) -> str:
    return bytes(token - 1 for token in tokens).decode(errors="replace")


def collapse(alignment: Sequence[int]) -> list[int]:
    """The tokens that a CTC alignment spells."""
    return [token for token, _ in groupby(alignment) if token != BLANK]


def shortest_alignment(tokens: Sequence[int]) -> int:
    """CTC needs an output for each token, and a blank between equal neighbours."""
    return len(tokens) + sum(left == right for left, right in pairwise(tokens))


def edit_distance(said: str, heard: str) -> int:
    row = list(range(len(heard) + 1))
    for position, wanted in enumerate(said, 1):
        above, row = row, [position]
        for column, got in enumerate(heard):
            row.append(min(above[column] + (wanted != got), above[column + 1] + 1, row[column] + 1))
    return row[-1]
