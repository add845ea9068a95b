"""Calls the callbacks, and keeps their state."""

from __future__ import annotations

import contextlib
import difflib
import functools
import inspect
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from torch import Tensor

from xltrain._utils import serialization
from xltrain._utils.console import Console, nearest
from xltrain._utils.digests import digest
from xltrain._utils.user_code import globals_named_by, is_users
from xltrain.distributed.comm import Communicator
from xltrain.errors import CheckpointError, ConfigError
from xltrain.hooks import Callback, Run
from xltrain.task import Task

Hook = Callable[..., Any]


def _unless_split(tensors: Sequence[Tensor]) -> list[Any]:
    """A tensor that is split over the processes is one value, though each holds other elements of it."""
    return [None if hasattr(tensor, "device_mesh") else tensor for tensor in tensors]


def _refuse_split(tensors: Sequence[Tensor]) -> list[Tensor]:
    if any(each is None for each in _unless_split(tensors)):
        raise CheckpointError(
            "A callback's state has tensors that are split over the processes, and differs between the processes in "
            "other ways too. Keep the two in separate callbacks."
        )
    return list(tensors)


class HookRunner:
    """A run's callbacks."""

    def __init__(self, callbacks: Sequence[Callback], run: Run) -> None:
        self._callbacks = callbacks
        self._run = run
        self._later = {name: [later_hook(callback, name) for callback in callbacks] for name in LATER_HOOKS}
        self._put_off: list[Callable[[], object]] | None = None

    def named(self, name: str) -> list[Hook]:
        """The callbacks' methods of that name, less those that do nothing."""
        methods = self._later.get(name) or [getattr(callback, name) for callback in self._callbacks]
        return [method for method in methods if getattr(method, "__func__", None) is not getattr(Callback, name)]

    def call(self, name: str, *args: Any) -> None:
        self.call_each(self.named(name), *args)

    def caller(self, name: str) -> Callable[[], None] | None:
        """A function that calls that hook, or None if no callback has it."""
        hooks = self.named(name)
        if not hooks:
            return None
        return functools.partial(self.call_each, hooks)

    def call_each(self, hooks: list[Hook], *args: Any) -> None:
        """Call `hooks`, and then what they have put off."""
        put_off: list[Callable[[], object]] = []
        outer, self._put_off = self._put_off, put_off
        try:
            for hook in hooks:
                hook(self._run, *args)
        except RuntimeError as error:
            if "mixed torch.Tensor and DTensor" not in str(error):
                raise
            raise ConfigError(
                f"{getattr(hook, '__qualname__', 'A callback')} combines a whole tensor with one that parallel=fsdp "
                "has split. Use the full_tensor() of the split one, or make the other from the weights in on_start, as "
                "with torch.zeros_like(weight): then it also comes back split from a checkpoint of whole weights."
            ) from error
        finally:
            self._put_off = outer
        for action in put_off:
            action()

    def after_hooks(self, action: Callable[[], object]) -> None:
        if self._put_off is None:
            action()
        else:
            self._put_off.append(action)

    @contextlib.contextmanager
    def ending(self) -> Iterator[None]:
        """Call every `on_end`, whatever happens before it or in it."""
        error: BaseException | None = None

        def end(callback: Callback) -> None:
            callback.on_end(self._run, error)

        with contextlib.ExitStack() as stack:
            for callback in reversed(self._callbacks):
                stack.callback(end, callback)
            try:
                yield
            except GeneratorExit:
                raise
            except BaseException as raised:
                error = raised
                raise

    def evaluation_weights(self) -> dict[str, Tensor]:
        weights: dict[str, Tensor] = {}
        for hook in self.named("evaluation_weights"):
            given = hook()
            if self._are_weights(given):
                weights.update(given)
                continue
            method = f"{type(hook.__self__).__name__}.evaluation_weights"  # type: ignore[attr-defined]
            if isinstance(given, Mapping) and any(isinstance(each, Tensor) and each.dim() for each in given.values()):
                own = self._run.task.state_dict(keep_vars=True)
                name = next(name for name, value in given.items() if not self._are_weights({name: value}))
                raise ConfigError(
                    f"{method} gives {name!r}, but each entry must be a tensor under its name in the task's "
                    f"state_dict, such as {nearest(str(name), own, 0)!r}. If it is a helper of your own, rename it."
                )
            self._run.warn(
                f"{method} is passed over, as it gives no tensors by their names in the task's state_dict. If it "
                "is a helper of your own, rename it.",
                method,
            )
        return weights

    def _are_weights(self, given: object) -> bool:
        if not isinstance(given, Mapping):
            return False
        own = self._run.task.state_dict(keep_vars=True)
        return all(name in own and isinstance(value, Tensor) for name, value in given.items())

    def state_dict(self) -> dict[str, Any]:
        states = {name: callback.state_dict() for name, callback in by_class(self._callbacks).items()}
        return {name: state for name, state in states.items() if state}

    def states_unlike_rank_zeros(self, comm: Communicator) -> dict[str, Any]:
        """What this process must save for itself. All processes must call this."""
        if comm.world_size == 1:
            return {}
        states = self.state_dict()
        digests = {name: digest(serialization.pack(state, _unless_split)) for name, state in states.items()}
        first = comm.broadcast(digests)
        own = {name: state for name, state in states.items() if digests[name] != first.get(name)}
        serialization.pack(own, _refuse_split)
        return own

    def load_state_dict(self, states: dict[str, Any]) -> None:
        named = by_class(self._callbacks)
        for name, callback in named.items():
            if name in states:
                callback.load_state_dict(states[name])
        dropped = ", ".join(name for name in states if name not in named)
        if dropped:
            self._run.warn(
                f"The checkpoint has state for {dropped}, which this run lacks. Add it back to keep that state.",
                "callbacks",
            )

    def first_states(self) -> dict[str, Any]:
        """As `state_dict`, before the first step, when some of the state may not exist."""
        states = {}
        for name, callback in by_class(self._callbacks).items():
            with contextlib.suppress(AttributeError):
                states[name] = callback.state_dict()
        return states

    def check_portable(self) -> None:
        """Find out now, rather than at the first save, whether the state is of a kind that can be saved."""
        serialization.check({"callbacks": self.first_states()})

    def saves_whole_checkpoints(self) -> bool:
        """Whether the built-in `on_save` is among the hooks. One of the user's own may write less."""
        return any(hook.__module__.startswith("xltrain.callbacks") for hook in self.named("on_save"))


T = TypeVar("T")


def by_class(items: Iterable[T]) -> dict[str, T]:
    """The second of a class is `Name 2`."""
    seen: Counter[str] = Counter()
    named = {}
    for item in items:
        name = type(item).__name__
        seen[name] += 1
        if seen[name] > 1:
            name = f"{name} {seen[name]}"
        named[name] = item
    return named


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


def check_method_names(task: Task, callbacks: Sequence[Callback], console: Console) -> None:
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


def check_evaluation_methods(task: Task, callbacks: Sequence[Callback]) -> None:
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
