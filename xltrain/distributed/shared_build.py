"""Builds a model for `parallel=fsdp` once on each host, with the weights of a plain build.

A host's first process, its leader, builds the model in files. The others run the same code for its Python objects, but
with the large parameters on the meta device. They then map the leader's files copy-on-write, and receive its other
weights. Where that would not give the same task, each process builds the model in full.
"""

from __future__ import annotations

import contextlib
import logging
import pickle
import socket
import warnings
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from xltrain._compat.process_groups import all_groups, collective_counts
from xltrain._utils import parameters
from xltrain._utils.console import logger
from xltrain._utils.object_graph import (
    RNG_TYPES,
    Contents,
    attributes,
    closure_variables,
    has_type,
    walk,
    wrapped_parts,
)
from xltrain.distributed import model_init
from xltrain.distributed.comm import Communicator
from xltrain.distributed.mesh import Launch
from xltrain.distributed.model_init import TensorFile


@dataclass(frozen=True)
class _LeadersBuild:
    """What a leader sends to the other processes of its host."""

    fingerprints: dict[str, object]
    weights: dict[str, Tensor | TensorFile]
    rng_state: Tensor


def build_once_per_host(
    build: Callable[[], nn.Module], needs_fp32: Callable[[nn.Module], bool], launch: Launch
) -> nn.Module:
    """A collective: what `build` returns, with large parameters that the processes of a host share until they write.

    Args:
        build: Seeds the RNGs and builds the model. It may be called twice.
        needs_fp32: Whether a fit would convert the model to fp32. If so that is done here, to share the result.
        launch: The processes, which have joined the default process group.
    """
    with _communicators(launch) as (world, host):
        is_leader = host.rank == 0
        task, on_meta = _first_build(build, needs_fp32, launch.rank, is_leader)
        leaders = host.broadcast(_describe(task) if task is not None and is_leader else None)
        assert leaders is not None
        if task is not None and on_meta and (problem := _take_weights(task, leaders)):
            _say_not_shared(launch.rank, problem)
            task = None
        # All build again or none, as `build` may call collectives. Until here, the others may open the files.
        if all(world.all_gather(task is not None)):
            assert task is not None
            if is_leader:
                _make_copy_on_write(task, leaders)
            return task
    del task, leaders
    return _build_in_files(build, needs_fp32)


@contextlib.contextmanager
def _communicators(launch: Launch) -> Iterator[tuple[Communicator, Communicator]]:
    """Over all processes, and over this host's. An error closes them abruptly, so that no other process waits."""
    with contextlib.ExitStack() as stack:
        mesh = launch.new_mesh(lambda: "building the model")
        stack.push(lambda kind, *_: mesh.close(abruptly=kind is not None))
        names = mesh.world.all_gather(socket.gethostname())
        hosts = [[rank for rank, name in enumerate(names) if name == each] for each in dict.fromkeys(names)]
        host = launch.new_communicator(lambda: "building the model", hosts)
        stack.push(lambda kind, *_: host.close(abruptly=kind is not None))
        yield mesh.world, host


def _first_build(
    build: Callable[[], nn.Module], needs_fp32: Callable[[nn.Module], bool], rank: int, is_leader: bool
) -> tuple[nn.Module | None, bool]:
    """The task, and whether it awaits the leader's weights. It is None if all processes must build again."""
    if not is_leader:
        counts = collective_counts(all_groups())
        try:
            return _build_on_meta(build, needs_fp32), True
        except Exception as error:  # If the meta device is not the cause, the full build raises it again.
            _say_not_shared(rank, f"on the meta device it raised {error!r:.120}")
        # Starting over alone would repeat the collectives so far. If there were none, the leader may wait in the first.
        if collective_counts(all_groups()) != counts:
            logger.warning(
                "If the run now stalls, the model's __init__ calls collectives both before and after that error. "
                "Skip what raised it where the weight `is_meta`."
            )
            return None, False
    return _build_in_files(build, needs_fp32), False


def _build_in_files(build: Callable[[], nn.Module], needs_fp32: Callable[[nn.Module], bool]) -> nn.Module:
    with model_init.parameters_on_disk():
        task = build()
    if needs_fp32(task):
        parameters.to_master_weights(task, model_init.copy_to_disk)
    model_init.move_parameters_to_disk(task, pretrained_too=False)
    return task


def _build_on_meta(build: Callable[[], nn.Module], needs_fp32: Callable[[nn.Module], bool]) -> nn.Module:
    def move_to_meta(module: nn.Module, name: str, param: Tensor) -> None:
        if not model_init.is_large(param) or model_init.is_pretrained(param):
            return
        if isinstance(module, nn.Embedding) and any(each.is_meta for each in module.parameters()):
            # `from_pretrained` is loading it, and will refuse a model whose first parameter is on the meta device.
            _replace(param, param.new_full((), torch.nan).expand(param.shape))
        else:
            _replace(param, param.detach().to("meta"))

    warnings.filterwarnings("ignore", ".*copying from a non-meta parameter")  # By `load_state_dict`.
    with register_module_parameter_registration_hook(move_to_meta):
        task = build()
    if needs_fp32(task):
        for param in filter(model_init.is_plain, parameters.half_parameters(task).values()):
            _replace(param, param.detach().to("meta"))
        parameters.to_master_weights(task, Tensor.to)
    # Some code keeps a weight's device, as PEFT does.
    meta, cpu = torch.device("meta"), torch.device("cpu")
    for held in (each for value in _contents(task).values() for each in Contents.of(value)):
        held.restore([cpu if type(each) is torch.device and each == meta else each for each in held.values])
    return task


def _describe(task: nn.Module) -> _LeadersBuild:
    weights = {name: TensorFile.of(each) or each.detach().clone() for name, each in _sent_weights(task).items()}
    return _LeadersBuild(_fingerprints(task), weights, torch.get_rng_state())


def _take_weights(task: nn.Module, leaders: _LeadersBuild) -> str | None:
    """Complete a build on the meta device. Returns None, or why that would not give the task of a plain build."""
    own = _fingerprints(task)
    for path in {**own, **leaders.fingerprints}:
        if own.get(path) != leaders.fingerprints.get(path):
            return f"{path.replace('._modules', '')} differs between the processes"
    try:
        for name, weight in _sent_weights(task).items():
            values = leaders.weights[name]
            if isinstance(values, TensorFile):
                _replace(weight, values.map())
            elif weight.is_meta:
                _replace(weight, values)
            else:
                weight.detach().copy_(values)
    except (OSError, RuntimeError) as error:
        return f"it cannot take the first process's weights: {error}"
    torch.set_rng_state(leaders.rng_state)
    return None


def _make_copy_on_write(task: nn.Module, leaders: _LeadersBuild) -> None:
    """Or the leader's later changes to its weights would show in the other processes."""
    for name, weight in _sent_weights(task).items():
        if isinstance(file := leaders.weights[name], TensorFile):
            weight.data = file.map()


def _sent_weights(task: nn.Module) -> dict[str, Tensor]:
    """The plain parameters and buffers, but for those that each process maps from a pretrained model's own file."""
    weights = (*task.named_parameters(), *task.named_buffers())
    plain = {name: each for name, each in weights if model_init.is_plain(each) and (each.is_cpu or each.is_meta)}
    return {name: each for name, each in plain.items() if not model_init.is_pretrained(each)}


def _replace(weight: Tensor, values: Tensor) -> None:
    """As `weight.data = values`, which torch refuses between the CPU and the meta device."""
    new = nn.Parameter(values, weight.requires_grad) if isinstance(weight, nn.Parameter) else values
    vars(new).update(vars(weight))
    torch.utils.swap_tensors(weight, new)


def _fingerprints(task: nn.Module) -> dict[str, object]:
    """By path, all that the task holds but the values of `_sent_weights`. Any of it may stem from them or the RNG."""
    sent = set(map(id, _sent_weights(task).values()))
    found: dict[str, object] = {"torch's seed": torch.initial_seed()}
    for path, value in _contents(task).items():
        found[path] = type(value).__name__
        if id(value) in sent:
            found[path] = value.shape, value.dtype, value.requires_grad
        elif not _members(value):
            with contextlib.suppress(Exception):  # Such as a lock; or a meta tensor, which then differs.
                found[path] = _checksum(value)
    return found


def _contents(task: nn.Module) -> dict[str, Any]:
    """The objects that the task holds, directly or not, by path."""
    found = {}

    def visit(path: str, value: Any) -> Iterable[tuple[str, Any]] | None:
        if has_type(value, (type, ModuleType, logging.Logger)):
            return None
        found[path] = value
        return [(f"{path}.{name}", member) for name, member in _members(value).items()] or None

    walk([("model", task)], visit)
    return found


def _members(value: Any) -> dict[Any, Any]:
    if has_type(value, (Tensor, *RNG_TYPES)):
        return {}
    if has_type(value, FunctionType):
        return {"defaults": value.__defaults__, "keywords": value.__kwdefaults__, **closure_variables(value)}
    if has_type(value, (set, frozenset)):  # The order of strings differs between processes.
        return dict(enumerate(sorted(value, key=repr)))
    if has_type(value, (list, tuple, deque, dict)):
        return attributes(value) | dict(value.items() if has_type(value, dict) else enumerate(value))
    return wrapped_parts(value) or attributes(value)


def _checksum(value: Any) -> int:
    if has_type(value, torch.Generator):
        value = value.get_state()
    if has_type(value, Tensor):
        return zlib.crc32(value.detach().to_dense().cpu().clone().reshape(-1).view(torch.uint8).numpy())
    return zlib.crc32(pickle.dumps(value))


def _say_not_shared(rank: int, reason: str) -> None:
    logger.info(f"parallel: rank {rank} builds its own copy of the model, as {reason}")
