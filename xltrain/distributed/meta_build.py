"""Repeats another process's build of a model with the large parameters on the meta device, for its Python objects.

Nothing is drawn for those parameters, which would shift all later random draws. So `DrawRecorder` notes the RNG's state
before each draw of the full build, and `MetaBuild` restores it. That also notices code that needs the missing values.
"""

from __future__ import annotations

import contextlib
import copyreg
import gc
import sys
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from xltrain.distributed.model_init import is_large, is_plain, is_pretrained

Draws = dict[tuple[object, ...], Tensor]
"""By `_call_key`, the state of torch's RNG before each call that draws from it."""


class CannotShare(Exception):
    """Why a process must build its own copy of the model."""


class DrawRecorder(TorchFunctionMode):
    """A context that records `draws`, or a `problem` if they cannot be replayed."""

    def __init__(self) -> None:
        super().__init__()
        self.draws: Draws = {}
        self.problem: str | None = None
        self._calls: Counter[object] = Counter()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = list(filter(is_plain, (*args, *kwargs.values())))
        if kwargs.get("generator") is not None and any(map(is_large, tensors)):
            self.problem = "it draws large weights from a torch.Generator of its own"
        key, before = _call_key(self._calls, func, tensors), torch.get_rng_state()
        result = func(*args, **kwargs)
        if not before.equal(torch.get_rng_state()):
            self.draws[key] = before
        return result


class MetaBuild(TorchFunctionMode):
    """One build on the meta device, with the `draws` of a full build, which left the RNG in `rng_state`."""

    def __init__(self, draws: Draws, rng_state: Tensor) -> None:
        super().__init__()
        self._draws, self._rng_state = draws, rng_state
        self._calls: Counter[object] = Counter()
        self._problem: str | None = None
        """Noted rather than raised, as the model's code may catch errors."""
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._device = torch.device("meta")
        """Every meta tensor's `device` is this object, so its reference count tells whether the model keeps it."""
        self._references = sys.getrefcount(self._device)

    def run(self, build: Callable[[], nn.Module]) -> nn.Module:
        """What `build` returns. Raises `CannotShare` if that has needed what the meta device lacks."""
        warnings.filterwarnings("ignore", ".*copying from a non-meta parameter")  # By `load_state_dict`.
        with self, register_module_parameter_registration_hook(_move_to_meta), _refusing_to_pickle_meta():
            task = build()
        self._set_rng_state(self._rng_state)
        if self._problem:
            raise CannotShare(self._problem)
        if self._is_device_kept():  # As by PEFT.
            for module in task.modules():
                self._correct_devices(vars(module))
        return task

    def has_leftovers(self) -> bool:
        """Whether anything in this process still holds a meta tensor of this build, or its device."""
        if self._storages or self._is_device_kept():
            gc.collect()
        return bool(self._storages) or self._is_device_kept()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = list(filter(is_plain, (*args, *kwargs.values())))
        if (state := self._draws.get(_call_key(self._calls, func, tensors))) is not None:
            self._set_rng_state(state)
        try:
            result = func(*args, **kwargs)
        except Exception as error:
            if any(each.is_meta for each in tensors):
                self._problem = f"the shared build raised {error!r:.120}"
            raise
        outputs = filter(is_plain, result if isinstance(result, (tuple, list)) else [result])
        self._storages.update(each.untyped_storage() for each in outputs if each.is_meta)
        return self._device if type(result) is torch.device and result == self._device else result

    def _set_rng_state(self, state: Tensor) -> None:
        seed = torch.initial_seed()
        torch.set_rng_state(state)
        if torch.initial_seed() != seed:
            self._problem = "it seeds torch differently in each process"

    def _is_device_kept(self) -> bool:
        return sys.getrefcount(self._device) > self._references

    def _correct_devices(self, values: dict[Any, Any]) -> None:
        for key, value in values.items():
            if value is self._device:
                values[key] = torch.device("cpu")
            elif type(value) is dict:
                self._correct_devices(value)


def replace_values(weight: Tensor, values: Tensor) -> None:
    """As `weight.data = values`, which torch refuses between the CPU and the meta device."""
    new = nn.Parameter(values, weight.requires_grad) if isinstance(weight, nn.Parameter) else values.detach()
    vars(new).update(vars(weight))
    torch.utils.swap_tensors(weight, new)


def _move_to_meta(module: nn.Module, name: str, param: Tensor) -> None:
    if is_large(param) and not is_pretrained(param):
        replace_values(param, param.detach().to("meta"))


def _call_key(calls: Counter[object], func: Any, tensors: list[Tensor]) -> tuple[object, ...]:
    """Names a call alike in both builds. The sizes keep apart the calls that torch skips on the meta device."""
    kind = (func.__name__, *(each.numel() for each in tensors))
    calls[kind] += 1
    return *kind, calls[kind]


@contextlib.contextmanager
def _refusing_to_pickle_meta() -> Iterator[None]:
    """Or `torch.save` would write a file without the weights' values, perhaps over that of the full build."""

    def reduce(tensor: Tensor) -> Any:
        if tensor.is_meta:
            raise CannotShare("it saves its weights")
        return tensor.__reduce_ex__(2)

    copyreg.pickle(Tensor, reduce)
    try:
        yield
    finally:
        del copyreg.dispatch_table[Tensor]
