"""CTC loss and edit distance for transcripts of a few tokens, in plain tensor operations.

XLA has no `ctc_loss` and would go through the CPU in the middle of each step. These stay in one graph. Their cost
grows with the cube of the transcript's length, so they are no use for sentences.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from .text import BLANK

MOST_TOKENS = 8
# Finite, so that no gradient is NaN.
_NEVER = -1e30


def ctc_loss(scores: Tensor, lengths: Tensor, targets: Tensor, target_lengths: Tensor) -> Tensor:
    """Each row's loss. An output is a matrix of moves between CTC's states, and a row is their product."""
    states = pad(torch.stack([torch.full_like(targets, BLANK), targets], 2).flatten(1), (0, 1), value=BLANK)
    places = torch.arange(states.shape[1], device=scores.device)
    jump = places - places[:, None]
    allowed = (jump == 0) | (jump == 1) | ((jump == 2) & (states[:, :, None] != states[:, None]))
    spelt = states[:, None] == torch.arange(scores.shape[2], device=scores.device)[:, None]
    moves = torch.where(allowed[:, None], (scores @ spelt.to(scores.dtype))[:, :, None], _NEVER)

    outputs = 1 << (scores.shape[1] - 1).bit_length()
    moves = pad(moves, (0, 0, 0, 0, 0, outputs - scores.shape[1]))
    real = torch.arange(outputs, device=scores.device) < lengths[:, None]
    moves = torch.where(real[..., None, None], moves, (jump != 0) * _NEVER)
    while moves.shape[1] > 1:
        earlier, later = moves.unflatten(1, (-1, 2)).unbind(2)
        moves = (earlier[..., None] + later[..., None, :, :]).logsumexp(-2)

    from_end = 2 * target_lengths[:, None] - places
    return -torch.where((from_end == 0) | (from_end == 1), moves[:, 0, 0], _NEVER).logsumexp(-1)


def edit_distance(alignments: Tensor, lengths: Tensor, targets: Tensor, target_lengths: Tensor) -> Tensor:
    """Each row's distance, in tokens, from its target to what its alignment spells."""
    outputs = torch.arange(alignments.shape[1] + 1, device=alignments.device)
    new = alignments != pad(alignments, (1, 0), value=BLANK)[:, :-1]
    heard = new & (alignments != BLANK) & (outputs[1:] <= lengths[:, None])
    # The usual table, with a column for every output. One that spells nothing costs nothing to pass over.
    count = pad(heard.long(), (1, 0)).cumsum(1)
    inserted = torch.where(outputs <= outputs[:, None], count[:, :, None] - count[:, None], len(outputs) + MOST_TOKENS)
    row, distance = count, count[:, -1]
    for position, token in enumerate(targets.unbind(1), 1):
        matched = row[:, :-1] + ((alignments != token[:, None]) | ~heard).long()
        row = torch.cat([row[:, :1] + 1, torch.minimum(matched, row[:, 1:] + 1)], 1)
        row = (row[:, None] + inserted).amin(2)
        distance = torch.where(position <= target_lengths, row[:, -1], distance)
    return distance
