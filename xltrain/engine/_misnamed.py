"""Finds methods of a task or a callback that were meant for the engine, but that it would not or could not call."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Iterable

from xltrain._console import Console
from xltrain.errors import ConfigError
from xltrain.hooks import Callback
from xltrain.task import Task

_HOOKS = [name for name in vars(Callback) if name.startswith("on_")]
_LIGHTNINGS = {"validation_step": "eval_step", "test_step": "eval_step", "configure_optimizers": "optimizers"}


def check(task: Task, callbacks: Iterable[Callback], console: Console) -> None:
    for theirs, ours in _LIGHTNINGS.items():
        if hasattr(type(task), theirs) and getattr(getattr(task, ours), "__func__", None) is getattr(Task, ours):
            _warn(console, task, theirs, f"Its name here is {ours}{_parameters(getattr(Task, ours))}.")
    for name in _hook_like(task):
        _warn(console, task, name, "Hooks belong to a Callback.")
    for callback in callbacks:
        for name in _hook_like(callback):
            if name in _HOOKS:
                _check_parameters(callback, name)
            else:
                _warn(
                    console, callback, name, f"The nearest hook is {difflib.get_close_matches(name, _HOOKS, 1, 0)[0]}."
                )


def _hook_like(owner: object) -> list[str]:
    return [name for name in dir(type(owner)) if name.startswith("on_") and callable(getattr(type(owner), name))]


def _parameters(method: object) -> str:
    assert callable(method)
    return f"({', '.join(inspect.signature(method).parameters)})"


def _check_parameters(callback: Callback, name: str) -> None:
    model = getattr(Callback, name)
    arguments = list(inspect.signature(model).parameters)[1:]
    try:
        # A decorator may take other arguments than the function that it wraps.
        inspect.signature(getattr(callback, name), follow_wrapped=False).bind(*arguments)
    except ValueError:
        return  # It is built in, and tells no signature.
    except TypeError:
        raise ConfigError(
            f"{type(callback).__name__}.{name} cannot take the arguments that the engine calls it with. "
            f"Define it as {name}{_parameters(model)}."
        ) from None


def _warn(console: Console, owner: object, name: str, advice: str) -> None:
    method = f"{type(owner).__name__}.{name}"
    console.warn(method, f"The engine never calls {method}. {advice} If it is a helper of your own, rename it.")
