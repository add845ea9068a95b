"""Tells the user's own functions from libraries', and finds the globals that they use."""

from __future__ import annotations

import random
import sysconfig
from pathlib import Path
from types import CodeType, FunctionType

import numpy as np
import torch

GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)

_LIBRARIES = (
    *{sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")},
    str(Path(torch.__file__).parents[1]),
    str(Path(__file__).parents[1]) + "/",
    "<frozen",
)


def is_users(function: FunctionType) -> bool:
    return not function.__code__.co_filename.startswith(_LIBRARIES)


def globals_named_by(function: FunctionType) -> list[str]:
    return [name for name in dict.fromkeys(_names(function.__code__)) if name in function.__globals__]


def _names(code: CodeType) -> list[str]:
    inner = [name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names(constant)]
    return [*code.co_names, *inner]
