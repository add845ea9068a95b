"""Calls the task's and the callbacks' hooks, and collects the callbacks' state; refuses hooks that would never run."""

from __future__ import annotations

import contextlib
import difflib
import functools
import inspect
import operator
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from xltrain._utils import serialization
from xltrain._utils.console import nearest
from xltrain._utils.digests import digest
from xltrain._utils.object_graph import closure_variables, global_variables, is_user_function, walk, wrapped_parts
from xltrain._utils.shards import map_state
from xltrain.distributed.comm import Communicator
from xltrain.errors import CheckpointError, ConfigError
from xltrain.hooks import Callback, Run
from xltrain.task import Out, Task

T = TypeVar("T")
Hook = Callable[..., Any]

_HOOKS = [name for name in vars(Callback) if name.startswith("on_")]
_VALUE_HOOKS = ("evaluation_weights", "vetoes_update")
_ENGINE_ONLY_HOOKS = ("on_gradients", "on_update", "on_resume", "on_save", "on_batch_end")
"""A user may give a helper method one of these names. If the callback calls it too, it would run twice."""
_LIGHTNING_METHODS = {
    "training_step": "step",
    "validation_step": "eval_step",
    "test_step": "eval_step",
    "configure_optimizers": "optimizers",
}
_OTHER_FRAMEWORKS_HOOK = re.compile(r"on_(\w+_(start|begin|end)|(before|after)_\w+|(save|load)_checkpoint)")
"""How Lightning, Keras and transformers name their hooks."""
_TYPO_SIMILARITY = 0.85
"""How alike two names must be for one to be a typo. `val_step` and `optimisers` are; `update` and `predict` are not."""

_SHARDED_PATHS = "sharded paths"
"""Among a rank's own callback states, the key of the paths at which those have sharded tensors."""


class HookRunner:
    """Calls one run's hooks, the task's first and then the callbacks' in order; saves and loads callbacks' state."""

    def __init__(self, callbacks: Sequence[Callback], run: Run) -> None:
        self._callbacks = callbacks
        self._run = run
        self._task_hooks = _hooks_of_task(run.task, callbacks)
        self._deferred: list[Callable[[], object]] | None = None
        """What `Run.after_hooks` has queued during the present hook. None outside hooks."""

    def named(self, name: str) -> list[Hook]:
        """The task's and the callbacks' hooks of that name, without those that are `Callback`'s empty default."""
        owners = [self._run.task] if name in self._task_hooks else []
        owners += [each for each in self._callbacks if not _is_callbacks_helper(each, name, self._run.task)]
        methods = [getattr(owner, name) for owner in owners]
        return [method for method in methods if getattr(method, "__func__", None) is not getattr(Callback, name)]

    def call(self, name: str, *args: Any) -> None:
        self.call_each(self.named(name), *args)

    def caller(self, name: str) -> Callable[[], None] | None:
        """A function that calls that hook, or None if no callback has it, so that steps can skip the call."""
        hooks = self.named(name)
        if not hooks:
            return None
        return functools.partial(self.call_each, hooks)

    def call_each(self, hooks: Sequence[Hook], *args: Any) -> None:
        """Call `hooks`, and then the actions that they have deferred."""
        deferred: list[Callable[[], object]] = []
        outer, self._deferred = self._deferred, deferred
        try:
            for hook in hooks:
                hook(self._run, *args)
        except RuntimeError as error:
            if "mixed torch.Tensor and DTensor" not in str(error):
                raise
            raise ConfigError(
                f"{getattr(hook, '__qualname__', 'A callback')} combines a whole tensor with one that parallel=fsdp "
                "has sharded. Use the full_tensor() of the sharded one, or make the other from the weights in "
                "on_start, as with torch.zeros_like(weight): then it is also sharded when a checkpoint is loaded."
            ) from error
        finally:
            self._deferred = outer
        for action in deferred:
            action()

    def call_for_batches(self, hooks: Sequence[Hook], results: Iterable[tuple[Any, Out]]) -> None:
        """Call the `on_batch_end` hooks for each batch and its result."""
        for batch, out in results:
            self.call_each(hooks, batch, out)

    def after_hooks(self, action: Callable[[], object]) -> None:
        if self._deferred is None:
            action()
        else:
            self._deferred.append(action)

    @contextlib.contextmanager
    def calling_on_end(self) -> Iterator[None]:
        """Call every `on_end` after the block, even if the block or another `on_end` raises."""
        error: BaseException | None = None

        def end(hook: Hook) -> None:
            hook(self._run, error)

        with contextlib.ExitStack() as stack:
            for hook in reversed(self.named("on_end")):
                stack.callback(end, hook)
            try:
                yield
            except GeneratorExit:  # The caller of `predict` has stopped reading, which is no failure.
                raise
            except BaseException as raised:
                error = raised
                raise

    def evaluation_weights(self) -> dict[str, Tensor]:
        """The weights that callbacks such as `EMA` want validated in place of the task's."""
        weights: dict[str, Tensor] = {}
        for hook in self.named("evaluation_weights"):
            given, own = hook(), self._run.task.state_dict(keep_vars=True)
            if isinstance(given, Mapping):
                wrong = [name for name, value in given.items() if name not in own or not isinstance(value, Tensor)]
            else:
                wrong = [given]
            if wrong:
                raise ConfigError(
                    f"{owner_name(hook)}.evaluation_weights gives {wrong[0]!r}, but it must give a dict of tensors by "
                    f"their names in the task's state_dict, such as {nearest(str(wrong[0]), own, 0)!r}. If it is a "
                    "helper of your own, rename it."
                )
            if given and inspect.ismethod(hook) and hook.__self__ is self._run.task:
                self._run.say(f"weights: validation and best.pt take those of {owner_name(hook)}.evaluation_weights()")
            weights.update(given)
        return weights

    def saves_whole_checkpoints(self) -> bool:
        """Whether the built-in `on_save` is among the hooks. A user's own may write less."""
        return any(hook.__module__.startswith("xltrain.callbacks") for hook in self.named("on_save"))

    def state_dict(self) -> dict[str, Any]:
        states = {name: callback.state_dict() for name, callback in by_class_name(self._callbacks).items()}
        return {name: state for name, state in states.items() if state}

    def initial_states(self) -> dict[str, Any]:
        """As `state_dict`, before the first step, when a callback may not have all of its attributes yet."""
        states = {}
        for name, callback in by_class_name(self._callbacks).items():
            with contextlib.suppress(AttributeError):
                states[name] = callback.state_dict()
        return states

    def rank_local_states(self, comm: Communicator) -> dict[str, Any]:
        """The states that differ from rank 0's, which this rank must save for itself. This is a collective.

        Sharded tensors are saved once, with rank 0's states. Here they are empty, and `with_rank_local` fills them in.
        """
        if comm.world_size == 1:
            return {}
        paths: list[tuple[Any, ...]] = []

        def unless_sharded(tensor: Any, path: tuple[Any, ...]) -> Any:
            if not hasattr(tensor, "device_mesh"):
                return tensor
            paths.append(path)
            return torch.empty(0)

        states = map_state(unless_sharded, serialization.unpack(serialization.pack(self.state_dict(), list)))
        digests = {name: digest(serialization.pack(state, list)) for name, state in states.items()}
        digests_of_rank_zero, paths_of_rank_zero = comm.broadcast((digests, paths))
        if not set(paths) <= set(paths_of_rank_zero):
            raise CheckpointError(
                f"The state of {next(path[0] for path in paths if path not in paths_of_rank_zero)} has a sharded "
                f"tensor on rank {comm.rank} that rank 0's lacks. Keep it under the same key on all ranks."
            )
        local = {name: state for name, state in states.items() if digests[name] != digests_of_rank_zero.get(name)}
        return {**local, _SHARDED_PATHS: paths} if local and paths else local

    def merged_states(self, saved: dict[str, Any], local_by_rank: list[dict[str, Any]]) -> dict[str, Any]:
        """The callbacks' states for a resume on another number of processes, given each earlier rank's own."""
        by_rank, merged = [with_rank_local(saved, local) for local in local_by_rank], dict(saved)
        for name, callback in by_class_name(self._callbacks).items():
            if name in saved:
                merged[name] = callback.merge_state_dicts([states[name] for states in by_rank])
        return merged

    def load_evaluation_states(self, states: dict[str, Any]) -> None:
        for name, callback in by_class_name(self._callbacks).items():
            if name in states:
                callback.load_evaluation_state(states[name])

    def load_state_dict(self, states: dict[str, Any]) -> None:
        callbacks = by_class_name(self._callbacks)
        for name, callback in callbacks.items():
            if name in states:
                callback.load_state_dict(states[name])
        dropped = ", ".join(name for name in states if name not in callbacks)
        if dropped:
            self._run.warn(
                f"The checkpoint has state for {dropped}, which this run lacks. Add it back to keep that state.",
                "callbacks",
            )


def callbacks_of_task(run: Run) -> list[Callback]:
    """What the task's `callbacks(run)` returns. `Task` has no default, as tasks use that name for other things too."""
    task = run.task
    if not inspect.isfunction(getattr(type(task), "callbacks", None)) or _parameters(task.callbacks) != "(run)":
        return []
    given = task.callbacks(run)
    if not isinstance(given, Sequence) or not all(isinstance(each, Callback) for each in given):
        raise ConfigError(
            f"{type(task).__name__}.callbacks returned {given!r}, but it must give a list of xltrain.Callback objects. "
            "If it is a helper of your own, rename it."
        )
    if any(kind.__module__ == "xltrain.callbacks.checkpoint" for each in given for kind in type(each).__mro__):
        raise ConfigError(
            f"{type(task).__name__}.callbacks returned a Checkpoint, which would write the same files as the engine's "
            "own. Pass it as Engine(callbacks=[...])."
        )
    return list(given)


def by_class_name(items: Iterable[T]) -> dict[str, T]:
    """Callbacks or trackers by the key under which their state is stored: `Name`, and `Name 2` for a second one.

    Unlike a position in the list, that key stays the same when another one is added.
    """
    seen: Counter[str] = Counter()
    named = {}
    for item in items:
        name = type(item).__name__
        seen[name] += 1
        if seen[name] > 1:
            name = f"{name} {seen[name]}"
        named[name] = item
    return named


def owner_name(hook: Hook) -> str:
    """The class name of the task or callback that has this hook, for messages."""
    return type(hook.__self__).__name__ if inspect.ismethod(hook) else "A callback"


def with_rank_local(saved: dict[str, Any], local: dict[str, Any]) -> dict[str, Any]:
    """The callbacks' states for this rank: rank 0's, but for those that `rank_local_states` gave here."""
    paths = set(local.get(_SHARDED_PATHS, ()))

    def filled_in(tensor: Any, path: tuple[Any, ...]) -> Any:
        return functools.reduce(operator.getitem, path, saved) if path in paths else tensor

    return saved | map_state(filled_in, {name: state for name, state in local.items() if name != _SHARDED_PATHS})


def check_methods(task: Task, callbacks: Sequence[Callback], run: Run) -> None:
    """Refuse misspelt hooks, Lightning's method names and wrong signatures, all of which would show late or never."""
    owners = [task, *callbacks]
    for owner, base in [(task, Task), *((callback, Callback) for callback in callbacks)]:
        for name, method in _user_methods(owner).items():
            advice = _advice(owner, base, name, method)
            if advice is None or _is_called_by(owners, owner, name):
                continue
            if not name.startswith("on_") or _looks_like_a_hook(name, method):
                raise ConfigError(_never_called(owner, name, advice))
            run.warn(_never_called(owner, name, advice), f"{type(owner).__name__}.{name}")
    for callback in callbacks:
        for name in (*_HOOKS, *_VALUE_HOOKS):
            if not _is_callbacks_helper(callback, name, task):
                _check_signature(callback, name)
        _refuse_double_calls(callback)


def check_evaluation_methods(task: Task, callbacks: Sequence[Callback]) -> None:
    """As `check_methods`, for only those methods that `Engine.evaluate` would miss."""
    for name, method in _user_methods(task).items():
        intended = _intended_method(task, Task, name, method)
        if intended in ("eval_step", "finalize") and not _is_called_by([task, *callbacks], task, name):
            raise ConfigError(_never_called(task, name, _right_name(Task, intended)))


def _hooks_of_task(task: Task, callbacks: Sequence[Callback]) -> set[str]:
    """The names of the task's hooks.

    A method of such a name is a helper if it has other parameters than the hook, and the user's code calls it or it
    comes from another library. One that is called by the user's code and has the hook's parameters could be either.
    """
    hooks, own_methods = set(), _user_methods(task)
    for name in (*_HOOKS, *_VALUE_HOOKS):
        if not inspect.isroutine(getattr(type(task), name, None)):
            continue
        is_called = _is_called_by([task, *callbacks], task, name)
        if (is_called or name not in own_methods) and not _has_hooks_parameters(task, name):
            continue
        others = [each for each in callbacks if not _means_its_own(each, name, task)]
        if is_called and _is_called_by([task, *others], task, name):
            raise ConfigError(_called_twice(task, name))
        _check_signature(task, name)
        hooks.add(name)
    return hooks


def _means_its_own(callback: Callback, name: str, task: Task) -> bool:
    """Whether the callback has that hook too, which passes no call on, and shows no way to the task."""
    members = [item for kind in _user_classes(callback) for item in vars(kind).items()]
    own = [_names_used_by(member) for key, member in members if key == name]
    if not own or any(name in used and "super" not in used for used in own):
        return False
    holds_task = any(each is task for each in vars(callback).values())
    return not holds_task and not any("task" in _names_used_by(member) for _, member in members)


def _is_callbacks_helper(callback: Callback, name: str, task: Task) -> bool:
    """Programs that are older than the hook `on_batch_end` may have a helper of that name, with other parameters."""
    if name != "on_batch_end" or _takes_hooks_arguments(callback, name):
        return False
    return _is_called_by([task, callback], callback, name)


def _has_hooks_parameters(owner: object, name: str) -> bool:
    if not _takes_hooks_arguments(owner, name):
        return False
    first = next(iter(inspect.signature(getattr(owner, name)).parameters.values()), None)
    return first is None or first.kind is first.VAR_POSITIONAL or first.name.lstrip("_") in ("run", "")


def _takes_hooks_arguments(owner: object, name: str) -> bool:
    arguments = list(inspect.signature(getattr(Callback, name)).parameters)[1:]
    try:
        # A decorator may take other arguments than the function that it wraps.
        inspect.signature(getattr(owner, name), follow_wrapped=False).bind(*arguments)
    except ValueError:
        return True  # A built-in function has no signature.
    except TypeError:
        return False
    return True


def _check_signature(owner: object, name: str) -> None:
    if not _takes_hooks_arguments(owner, name):
        raise ConfigError(
            f"{type(owner).__name__}.{name} cannot take the arguments that the engine calls it with. "
            f"Define it as {name}{_parameters(getattr(Callback, name))}. If it is a helper of your own, rename it."
        )


def _refuse_double_calls(callback: Callback) -> None:
    members = [item for kind in _user_classes(callback) for item in vars(kind).items()]
    for name in _ENGINE_ONLY_HOOKS:
        if not _takes_hooks_arguments(callback, name):
            continue
        others = [inspect.unwrap(member) for key, member in members if key != name and inspect.isfunction(member)]
        if name in dict(members) and any(name in each.__code__.co_names for each in filter(inspect.isfunction, others)):
            raise ConfigError(_called_twice(callback, name))


def _called_twice(owner: object, name: str) -> str:
    return (
        f"{type(owner).__name__}.{name} is a hook, which the engine calls, so no other method may call it. "
        "If it is a helper of your own, rename it."
    )


def _user_classes(owner: object) -> list[type]:
    built_in = ("xltrain.hooks", "xltrain.callbacks", "xltrain.trackers", "xltrain.lightning", "xltrain.app.")
    return [kind for kind in type(owner).__mro__ if not (kind in Task.__mro__ or kind.__module__.startswith(built_in))]


def _user_methods(owner: object) -> dict[str, Any]:
    """The public methods of `owner`, less those inherited from another library, which the user cannot rename."""
    kind = type(owner)
    own_packages = {each.__module__.partition(".")[0] for each in kind.__mro__ if issubclass(each, (Task, Callback))}

    def is_from_a_library(method: Any) -> bool:
        function = inspect.unwrap(method)
        if not inspect.isfunction(function) or is_user_function(function):
            return False
        return function.__module__.partition(".")[0] not in own_packages

    names = sorted({name for each in _user_classes(owner) for name in vars(each) if not name.startswith("_")})
    members = {name: getattr(kind, name, None) for name in names}
    return {name: each for name, each in members.items() if inspect.isroutine(each) and not is_from_a_library(each)}


def _advice(owner: object, base: type, name: str, method: Any) -> str | None:
    """What to write in place of a method that seems meant for the engine, which does not know it. Otherwise None."""
    if name.startswith("on_") and name not in _HOOKS:
        ours = re.sub("(validation|test)(_epoch)?", "eval", name)  # Lightning has hooks for each.
        return f"The nearest hook is {nearest(ours, _HOOKS, 0)}."
    intended = _intended_method(owner, base, name, method)
    if base is Task and (hook := _intended_method(owner, Callback, name, method)) in _VALUE_HOOKS:
        return _right_name(Callback, hook)
    return intended and _right_name(base, intended)


def _intended_method(owner: object, base: type, name: str, method: Any) -> str | None:
    """The method of `base` that `name` is Lightning's name for, or a typo of, unless `owner` overrides that too."""
    if name in vars(base):
        return None
    if base is Task and name in _LIGHTNING_METHODS:
        intended = _LIGHTNING_METHODS[name]
    else:
        known = [each for each, value in vars(base).items() if inspect.isfunction(value)]
        intended = next(iter(difflib.get_close_matches(name.lower(), known, 1, _TYPO_SIMILARITY)), "")
        if not intended or _parameters(method) != _parameters(getattr(base, intended)):
            return None
    default, own = getattr(base, intended), getattr(owner, intended, None)
    return intended if own is None or getattr(own, "__func__", None) is default else None


def _looks_like_a_hook(name: str, method: Any) -> bool:
    if difflib.get_close_matches(name, _HOOKS, 1, _TYPO_SIMILARITY) or _OTHER_FRAMEWORKS_HOOK.fullmatch(name):
        return True
    return inspect.isfunction(method) and list(inspect.signature(method).parameters)[1:2] in (["run"], ["trainer"])


def _is_called_by(callers: Sequence[object], owner: object, name: str) -> bool:
    """Whether the code of the task or of a callback uses that method of `owner`, other than through `super()`.

    Without this, a working program would be refused, such as a ported task whose `step` calls its `training_step`.
    """
    for caller in callers:
        for kind in _user_classes(caller):
            for key, member in vars(kind).items():
                used = _names_used_by(member)
                if name in used and (key != name or (caller is not owner and "super" not in used)):
                    return True
                if {"getattr", "on_"} <= used and name.startswith("on_"):  # As in getattr(self, f"on_{event}").
                    return True
    return False


def _names_used_by(member: object) -> set[str]:
    """The attribute names and strings in a method's code, and in that of the user's functions that it calls."""
    names: set[str] = set()

    def visit(_: None, value: Any) -> list[tuple[None, Any]]:
        if isinstance(value, str):
            names.add(value)
            return []
        if isinstance(value, (tuple, frozenset)):
            parts = list(value)
        elif inspect.iscode(value):
            parts = [*value.co_names, *value.co_consts]
        elif isinstance(value, (functools.cached_property, functools.partialmethod)):
            parts = [value.func]
        elif inspect.isfunction(value):
            variables = filter(inspect.isfunction, (global_variables(value) | closure_variables(value)).values())
            called = [each for each in variables if is_user_function(inspect.unwrap(each))]
            parts = [value.__code__, vars(value).get("__wrapped__"), *called]
        else:
            parts = [(wrapped_parts(value) or {}).get("function")]
        return [(None, part) for part in parts]

    walk([(None, member)], visit)
    return names


def _parameters(method: Hook) -> str:
    return f"({', '.join(inspect.signature(method).parameters)})"


def _right_name(base: type, name: str) -> str:
    return f"Its name here is {name}{_parameters(getattr(base, name))}."


def _never_called(owner: object, name: str, advice: str) -> str:
    return f"The engine never calls {type(owner).__name__}.{name}. {advice} If it is a helper of your own, rename it."
