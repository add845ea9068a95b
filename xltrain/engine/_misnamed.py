"""Finds methods of a task or a callback that were meant for the engine, but that it would not or could not call."""

from __future__ import annotations

import contextlib
import difflib
import functools
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

from xltrain._utils.console import Console, nearest
from xltrain._utils.user_code import globals_named_by, is_users
from xltrain.errors import ConfigError
from xltrain.hooks import Callback
from xltrain.task import Task

_HOOKS = [name for name in vars(Callback) if name.startswith("on_")]
LATER_HOOKS = ("on_update", "on_resume", "on_save", "evaluation_weights")
"""Hooks that came after the first release, whose names a callback may have used for something else."""

_LIGHTNINGS = {
    "training_step": "step",
    "validation_step": "eval_step",
    "test_step": "eval_step",
    "configure_optimizers": "optimizers",
}
_OTHERS_HOOKS = re.compile(r"on_(\w+_(start|begin|end)|(before|after)_\w+|(save|load)_checkpoint)")
"""How Lightning, Keras and transformers name theirs."""
_MISSPELT = 0.85
"""How alike a name must be to count as a slip. `val_step` and `optimisers` are; `update` and `predict` are not."""


def check(task: Task, callbacks: Sequence[Callback], console: Console) -> None:
    """Refuse a method that is plainly meant for the engine, unless the task or a callback calls it by itself."""
    owners = [task, *callbacks]
    for owner in owners:
        base = Callback if any(owner is each for each in callbacks) else Task
        for name, method in _own_methods(owner).items():
            if base is Callback and name in LATER_HOOKS and name in _HOOKS:
                _check_later_hook(console, owner, name)
            elif name not in vars(base) and (advice := _advice(owner, base, name, method)):
                if _is_helper(name, owner, owners):
                    continue
                if not name.startswith("on_") or _is_named_like_a_hook(name, method):
                    raise ConfigError(_never_called(owner, name, advice))
                _warn(console, owner, name, advice)
    for callback in callbacks:
        for name in _HOOKS:
            if name not in LATER_HOOKS:
                _check_parameters(callback, name)


def check_evaluation(task: Task, callbacks: Sequence[Callback]) -> None:
    """As `check`, for the methods that a test or a validation without a fit would miss."""
    for name, method in _own_methods(task).items():
        meant = _meant(task, Task, name, method)
        if meant in ("eval_step", "finalize") and not _is_helper(name, task, [task, *callbacks]):
            raise ConfigError(_never_called(task, name, _name_here(Task, meant)))


def _own_methods(owner: object) -> dict[str, Any]:
    """The public methods that the user's classes define. Those of another library's base class can't be renamed."""
    kind = type(owner)
    names = {name for each in kind.__mro__ if _is_users(each) for name in vars(each) if not name.startswith("_")}
    methods = {name: getattr(kind, name) for name in sorted(names) if inspect.isroutine(getattr(kind, name, None))}
    return {name: method for name, method in methods.items() if not _is_foreign(method, kind)}


def _is_foreign(method: Any, kind: type) -> bool:
    """Whether the method is from an installed package, and not from that of a task or callback among `kind`'s bases."""
    function = inspect.unwrap(method)
    if not inspect.isfunction(function) or is_users(function):
        return False
    own = {each.__module__.partition(".")[0] for each in kind.__mro__ if issubclass(each, (Task, Callback))}
    return function.__module__.partition(".")[0] not in own


def _is_users(kind: type) -> bool:
    return kind not in (*Task.__mro__, Callback) and not kind.__module__.startswith("xltrain.callbacks")


def _advice(owner: object, base: type, name: str, method: Any) -> str | None:
    """What to write in place of a method that looks as if it was meant for the engine. None for any other."""
    if name.startswith("on_"):
        return "Hooks belong to a Callback." if base is Task else f"The nearest hook is {nearest(name, _HOOKS, 0)}."
    meant = _meant(owner, base, name, method)
    return meant and _name_here(base, meant)


def _meant(owner: object, base: type, name: str, method: Any) -> str | None:
    """The method of `base` that `name` is Lightning's word for, or a slip for, if `owner` has not overridden it."""
    if name in vars(base):
        return None
    ours = [each for each, value in vars(base).items() if inspect.isfunction(value)]
    if base is Task and name in _LIGHTNINGS:
        meant = _LIGHTNINGS[name]
    else:
        meant = next(iter(difflib.get_close_matches(name.lower(), ours, 1, _MISSPELT)), "")
        if not meant or _parameters(method) != _parameters(getattr(base, meant)):
            return None
    if getattr(getattr(owner, meant), "__func__", None) is not getattr(base, meant):
        return None
    return meant


def _name_here(base: type, meant: str) -> str:
    return f"Its name here is {meant}{_parameters(getattr(base, meant))}."


def _is_named_like_a_hook(name: str, method: Any) -> bool:
    is_near = bool(difflib.get_close_matches(name, _HOOKS, 1, _MISSPELT))
    return is_near or bool(_OTHERS_HOOKS.fullmatch(name)) or _takes_run(method)


def _takes_run(method: Any) -> bool:
    return inspect.isfunction(method) and list(inspect.signature(method).parameters)[1:2] in (["run"], ["trainer"])


def _is_helper(name: str, owner: object, owners: Sequence[object]) -> bool:
    """Whether code that the task or a callback runs uses that name, other than to call the method it overrides."""
    for each in owners:
        for kind in filter(_is_users, type(each).__mro__):
            for key, member in vars(kind).items():
                used = _names_in(member)
                if name in used and (key != name or (each is not owner and "super" not in used)):
                    return True
                if {"getattr", "on_"} <= used and name.startswith("on_"):  # As in getattr(self, f"on_{event}").
                    return True
    return False


def _names_in(member: object) -> set[str]:
    """The attributes and strings in a method's code, and in that of the user's functions that it calls or wraps."""
    names: set[str] = set()
    waiting, seen = [member], {}
    while waiting:
        each = waiting.pop()
        if isinstance(each, str):
            names.add(each)
        elif id(each) not in seen:
            seen[id(each)] = each
            waiting += _parts(each)
    return names


def _parts(member: object) -> list[Any]:
    if isinstance(member, (staticmethod, classmethod)):
        return [member.__func__]
    if isinstance(member, property):
        return [member.fget]
    if isinstance(member, (functools.cached_property, functools.partialmethod)):
        return [member.func]
    if isinstance(member, (tuple, frozenset)):
        return list(member)
    if inspect.iscode(member):
        return [*member.co_names, *member.co_consts]
    if not inspect.isfunction(member):
        return []
    reached = [member.__globals__[name] for name in globals_named_by(member)]
    for cell in member.__closure__ or ():
        with contextlib.suppress(ValueError):  # The cell is empty.
            reached.append(cell.cell_contents)
    functions = [each for each in reached if inspect.isfunction(each) and is_users(inspect.unwrap(each))]
    return [member.__code__, vars(member).get("__wrapped__"), *functions]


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


def _check_later_hook(console: Console, callback: object, name: str) -> None:
    kind, expected = type(callback), _parameters(getattr(Callback, name))
    if _hook_definition(kind, name) is inspect.getattr_static(kind, name):
        return
    method = getattr(kind, name)
    advice = f"As a hook, it must be {name}{expected}, and no other method may call it."
    runs_anyway = name == "on_update" and name in _names_in(inspect.getattr_static(kind, "on_step_end"))
    if _takes_run(method) and not runs_anyway and (_parameters(method) == expected or not _mentions(kind, name)):
        raise ConfigError(_never_called(callback, name, advice))
    _warn(console, callback, name, advice)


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


def _never_called(owner: object, name: str, advice: str) -> str:
    return f"The engine never calls {type(owner).__name__}.{name}. {advice} If it is a helper of your own, rename it."


def _warn(console: Console, owner: object, name: str, advice: str) -> None:
    console.warn(f"{type(owner).__name__}.{name}", _never_called(owner, name, advice))
