"""`Mean`, `Sum` and `Cat`: wrappers that say how a step's metric is reduced over batches and processes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Mean:
    """A mean with a weight of its own, for a metric whose items are not the loss's.

    Args:
        value: The mean in this batch.
        weight: How many items it is over.
    """

    value: Tensor | float
    weight: Tensor | float = 1


@dataclass(frozen=True)
class Sum:
    """A metric that is summed over batches and processes.

    Args:
        value: This batch's share.
    """

    value: Tensor | float


@dataclass(frozen=True)
class Cat:
    """Rows to collect in evaluation. `Task.finalize` gets those of all batches and processes as one CPU tensor.

    They are not logged, and training ignores them.

    Args:
        value: This batch's rows. Its other dimensions must be the same in every batch.
    """

    value: Tensor
