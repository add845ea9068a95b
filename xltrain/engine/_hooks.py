"""Calls the callbacks, and keeps their state."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from xltrain._utils import serialization
from xltrain._utils.console import nearest
from xltrain._utils.digests import digest
from xltrain.distributed.comm import Communicator
from xltrain.engine import _misnamed
from xltrain.engine._class_names import by_class
from xltrain.errors import CheckpointError, ConfigError
from xltrain.hooks import Callback, Run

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


class Hooks:
    """A run's callbacks."""

    def __init__(self, callbacks: Sequence[Callback], run: Run) -> None:
        self._callbacks = callbacks
        self._run = run
        self._later = {
            name: [_misnamed.later_hook(callback, name) for callback in callbacks] for name in _misnamed.LATER_HOOKS
        }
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
