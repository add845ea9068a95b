"""Finds methods of a task or a callback that were meant for the engine, but that it would not or could not call."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from typing import Any

from xltrain._console import Console
from xltrain._nearest import nearest
from xltrain.errors import ConfigError
from xltrain.hooks import Callback
from xltrain.task import Task

_HOOKS = [name for name in vars(Callback) if name.startswith("on_")]
LATER_HOOKS = ("on_update", "on_resume", "on_save", "evaluation_weights")
"""Hooks that came after the first release, whose names a callback may have used for something else."""

_LIGHTNINGS = {"validation_step": "eval_step", "test_step": "eval_step", "configure_optimizers": "optimizers"}


def check(task: Task, callbacks: Iterable[Callback], console: Console) -> None:
    for theirs, ours in _LIGHTNINGS.items():
        if hasattr(type(task), theirs) and getattr(getattr(task, ours), "__func__", None) is getattr(Task, ours):
            _warn(console, task, theirs, f"Its name here is {ours}{_parameters(getattr(Task, ours))}.")
    for name in _hook_like(task):
        _warn(console, task, name, "Hooks belong to a Callback.")
    for callback in callbacks:
        for name in _hook_like(callback):
            if name in LATER_HOOKS:
                _check_later_hook(console, callback, name)
            elif name in _HOOKS:
                _check_parameters(callback, name)
            else:
                _warn(console, callback, name, f"The nearest hook is {nearest(name, _HOOKS, 0)}.")


def later_hook(callback: Callback, name: str) -> Callable[..., Any]:
    """The nearest method of that name, among the callback's classes, that is meant as the hook."""
    return _hook_definition(type(callback), name).__get__(callback)


def _hook_definition(kind: type, name: str) -> Any:
    owners = (owner for owner in kind.__mro__ if name in vars(owner))
    return vars(next(owner for owner in owners if owner is Callback or _is_hook(kind, owner, name)))[name]


def _is_hook(kind: type, owner: type, name: str) -> bool:
    """Whether `owner`'s method has the hook's parameters, and is no helper that the callback calls by itself."""
    method = vars(owner)[name]
    if not inspect.isfunction(method):
        return False
    expected = list(inspect.signature(getattr(Callback, name)).parameters)
    try:
        arguments = inspect.signature(method).bind(*expected).arguments
    except TypeError:
        return False
    if not name.startswith("on_"):
        return True
    takes_run = all(taken.strip("_") in ("run", "") for taken, given in arguments.items() if given == "run")
    is_ours = owner.__module__.startswith("xltrain.callbacks")
    return takes_run and (is_ours or not _mentions(kind, name))


def _mentions(kind: type, name: str) -> bool:
    """Whether another method of `kind` uses an attribute of that name."""
    others = [method for owner in kind.__mro__ for key, method in vars(owner).items() if key != name]
    functions = [inspect.unwrap(method) for method in others if inspect.isfunction(method)]
    return any(name in function.__code__.co_names for function in functions if inspect.isfunction(function))


def _check_later_hook(console: Console, callback: Callback, name: str) -> None:
    if _hook_definition(type(callback), name) is not inspect.getattr_static(type(callback), name):
        advice = f"As a hook, it must be {name}{_parameters(getattr(Callback, name))}, and no other method may call it."
        _warn(console, callback, name, advice)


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
