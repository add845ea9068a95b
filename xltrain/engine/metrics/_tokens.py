"""What a run logs of its tokens and its corpora. These names yield to a user's own metrics."""

from __future__ import annotations

from collections import Counter

from xltrain.data.readers._base import Reader
from xltrain.distributed.comm import Communicator

_COUNT = "train/tokens"


class TokenCount:
    """Adds `train/tokens` to the training metrics, unless the task has ever logged that itself."""

    def __init__(self) -> None:
        self._is_the_users = False

    def added_to(self, metrics: dict[str, float], tokens: int) -> dict[str, float]:
        self._is_the_users |= _COUNT in metrics
        if self._is_the_users or not metrics or not tokens:
            return metrics
        return {**metrics, _COUNT: float(tokens)}


def take_shares(reader: Reader, comm: Communicator) -> dict[str, float]:
    """Each corpus's share of what has been trained on since the last call. All processes must call this."""
    if not reader.is_mixed:
        return {}
    totals: Counter[str] = Counter()
    for own in comm.all_gather(dict(reader.corpora)):
        totals.update(own)
    # A corpus that has ended stays, at 0, so that its curve shows that.
    reader.corpora.subtract(dict(reader.corpora))
    return {f"data/share/{name}": amount / totals.total() for name, amount in totals.items() if totals.total()}
