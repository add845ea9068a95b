"""Which part of a source can tell its place through `state_dict`."""

from __future__ import annotations

import inspect
from typing import Any

from torch.utils.data import DataLoader


def has_state(source: object) -> bool:
    return callable(getattr(source, "state_dict", None)) and callable(getattr(source, "load_state_dict", None))


def gives_state(source: Any) -> bool:
    """Whether it has a `state_dict` that needs no arguments."""
    if not has_state(source):
        return False
    try:
        inspect.signature(source.state_dict).bind()
    except TypeError:
        return False
    return True


def is_torchdatas(loader: object) -> bool:
    return any(kind.__module__.startswith("torchdata.") for kind in type(loader).__mro__)


def loader_gives_state(source: Any) -> bool:
    """Whether `source` is a DataLoader with a state of its own. torchdata's only collects its stream's."""
    if not isinstance(source, DataLoader) or not gives_state(source):
        return False
    return has_state(source.dataset) or not is_torchdatas(source)
