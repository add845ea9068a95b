"""The part of the pipeline that both speech datasets share: from sound and text to padded batches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

import xltrain as xt
from xltrain.data import Stream

from . import audio, short, text
from .model import STRIDE


def sample(sound: audio.Sound, transcript: str, number: int) -> dict[str, Any]:
    """`number` names the sample in predictions, as batching changes the order."""
    frames = audio.log_mel(sound)
    missing = max(0, frames_needed(transcript) - len(frames))
    frames = torch.nn.functional.pad(frames, (0, 0, 0, missing))
    return {"frames": frames, "tokens": text.encode(transcript), "number": number}


def frames_needed(transcript: str) -> int:
    """Speech faster than the model's output rate is padded to this, or its loss would be infinite."""
    return STRIDE * text.shortest_alignment(text.encode(transcript))


def batched(
    samples: Stream, frame_budget: int, buckets: Sequence[int] | None, most_tokens: int | None = None
) -> Stream:
    """Batches of at most `frame_budget` padded frames: of one shape per bucket, or without buckets of any shape."""
    if not buckets:
        return samples.sort(200, "frames").batch(budget=frame_budget, length="frames").shuffle(16).pad()
    batches = samples.batch(budget=frame_budget, buckets=buckets, length="frames", multiple_of=8)
    return batches.pad(to={"tokens": most_tokens or _room_for_tokens})


def check_count(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise xt.ConfigError(f"{name}={value!r} must be a whole number of at least {least}.")


def _room_for_tokens(frames: int) -> int:
    # `short` counts errors by the token, which is a character only in ASCII, so unknown text stays out of it.
    return max(-(-frames // STRIDE), short.MOST_TOKENS + 1)
