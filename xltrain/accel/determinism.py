"""`engine.deterministic`: torch's switches for kernels that give the same bits in every run."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

import torch

_WORKSPACE = "CUBLAS_WORKSPACE_CONFIG"
_DETERMINISTIC_WORKSPACES = (":4096:8", ":16:8")


@contextlib.contextmanager
def deterministic_algorithms(warn_only: bool) -> Iterator[None]:
    """Turn the switches on for the block. With `warn_only`, an operator that has no such kernel is no error."""
    with contextlib.ExitStack() as stack:
        stack.callback(
            torch.use_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        torch.use_deterministic_algorithms(True, warn_only=warn_only)
        for flag, value in (("deterministic", True), ("benchmark", False)):
            stack.callback(setattr, torch.backends.cudnn, flag, getattr(torch.backends.cudnn, flag))
            setattr(torch.backends.cudnn, flag, value)
        workspace = os.environ.get(_WORKSPACE)
        if workspace is None:
            stack.callback(os.environ.pop, _WORKSPACE, None)
        else:
            stack.callback(os.environ.update, {_WORKSPACE: workspace})
        if workspace not in _DETERMINISTIC_WORKSPACES:
            os.environ[_WORKSPACE] = _DETERMINISTIC_WORKSPACES[0]
        yield
