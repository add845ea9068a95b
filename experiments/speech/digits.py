"""`dataset=speech_digits`: strings of digits, joined from ten recordings of one speaker.

It is a demonstration. Training and validation draw on the same ten recordings, so a low error rate shows that
training works, and says nothing about other voices.
"""

from __future__ import annotations

import random
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from xltrain.data import Stream, source

from . import audio, batches

_MOST_DIGITS = 5


def digit_strings(
    split: str, utterances: int, frame_budget: int = 4800, buckets: Sequence[int] | None = (200, 400, 600)
) -> Stream:
    """Batches of `utterances` spoken strings. Each `split` has its own, and "train" is shuffled."""
    batches.check_count("utterances", utterances, 1)
    numbers = source(range(utterances), shuffle=split == "train")
    return batches.batched(numbers.map(partial(utterance, split)), frame_budget, buckets, _MOST_DIGITS)


def utterance(split: str, number: int) -> dict[str, Any]:
    """One to five digits, each at its own speed and loudness, with pauses and noise. At most 6 seconds."""
    chance = random.Random(f"{split} {number}")
    digits = [chance.randrange(10) for _ in range(chance.randint(1, _MOST_DIGITS))]
    rate = _recording(0).rate
    pieces = []
    for digit in digits:
        spoken = _recording(digit).samples
        size = round(len(spoken) * chance.uniform(0.85, 1.15))
        stretched = torch.nn.functional.interpolate(spoken[None, None], size, mode="linear")[0, 0]
        pieces += [torch.zeros(chance.randrange(rate // 8)), stretched * chance.uniform(0.3, 1.0)]
    clean = torch.cat(pieces)
    noise = torch.randn(len(clean), generator=torch.Generator().manual_seed(chance.getrandbits(32)))
    noisy = audio.Sound(clean + noise * chance.uniform(0.001, 0.02), rate)
    return batches.sample(noisy, "".join(map(str, digits)), number)


@cache
def _recording(digit: int) -> audio.Sound:
    return audio.read(Path(__file__).parent / "recordings" / f"{digit}.wav")
