"""Builds a model for `parallel=fsdp` once on each host, with the weights of a plain build.

A host's first process, its leader, builds the model in files. The others then repeat that build on the meta device, and
map the leader's files copy-on-write. One that would not get the task of a plain build in this way builds its own.
"""

from __future__ import annotations

import contextlib
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from xltrain._compat.process_groups import collective_counts, threads_in_collectives
from xltrain._utils import parameters
from xltrain._utils.console import logger
from xltrain.distributed import model_init
from xltrain.distributed.comm import Communicator
from xltrain.distributed.deadlock import user_groups
from xltrain.distributed.mesh import Launch
from xltrain.distributed.meta_build import CannotShare, DrawRecorder, Draws, MetaBuild, replace_values
from xltrain.distributed.model_init import TensorFile
from xltrain.errors import ConfigError

_Build = Callable[[], nn.Module]
_NeedsFp32 = Callable[[nn.Module], bool]


@dataclass(frozen=True)
class _LeadersBuild:
    """What a leader sends to the other processes of its host."""

    files: dict[str, TensorFile]
    values: dict[str, Tensor]
    """The weights that are in no file, neither the leader's nor a pretrained model's."""
    outline: dict[str, object]
    draws: Draws
    rng_state: Tensor


def build_once_per_host(build: _Build, needs_fp32: _NeedsFp32, launch: Launch) -> nn.Module:
    """A collective: what `build` returns, with large parameters that the processes of a host share until they write.

    Args:
        build: Seeds the RNGs and builds the model. Processes other than leaders may call it twice.
        needs_fp32: Whether a fit would convert the model to fp32. If so that is done here, to share the result.
        launch: The processes, which have joined the default process group.
    """
    with _host_communicator(launch) as host:
        if host.rank:
            return _follow(build, needs_fp32, host, launch.rank)
        task = _lead(build, needs_fp32, host)
    # The others have opened the files by now. The leader's later changes to its weights must not show there.
    for weight in _weights(task).values():
        if file := TensorFile.of(weight):
            weight.data = file.map()
    return task


@contextlib.contextmanager
def _host_communicator(launch: Launch) -> Iterator[Communicator]:
    """All processes leave the context together. An error closes it abruptly, so that no other process waits."""
    with contextlib.ExitStack() as stack:
        mesh = launch.new_mesh(lambda: "building the model")
        stack.push(lambda kind, *_: mesh.close(abruptly=kind is not None))
        names = mesh.world.all_gather(socket.gethostname())
        hosts = [[rank for rank, name in enumerate(names) if name == each] for each in dict.fromkeys(names)]
        host = launch.new_communicator(lambda: "building the model", hosts)
        stack.push(lambda kind, *_: host.close(abruptly=kind is not None))
        yield host
        mesh.world.all_gather(None)


def _lead(build: _Build, needs_fp32: _NeedsFp32, host: Communicator) -> nn.Module:
    """Build in full, and broadcast either a `_LeadersBuild` or why the others cannot use one."""
    leader, counts, is_built = threading.get_ident(), collective_counts(user_groups()), threading.Event()

    def release_others_at_a_collective() -> bool:
        is_last = False
        while not is_last:
            is_last = is_built.wait(0.05)
            if collective_counts(user_groups()) != counts or leader in threads_in_collectives():
                host.broadcast("it communicates with other processes")
                return True
        return False

    with ThreadPoolExecutor(1) as pool:
        are_released = pool.submit(release_others_at_a_collective)
        try:
            with DrawRecorder() as recorder:
                task = _build_in_files(build, needs_fp32)
        finally:
            is_built.set()
    if not are_released.result():
        host.broadcast(recorder.problem or _describe(task, recorder.draws))
    return task


def _describe(task: nn.Module, draws: Draws) -> _LeadersBuild:
    weights = {name: each for name, each in _weights(task).items() if not model_init.is_pretrained(each)}
    files = {name: file for name, each in weights.items() if (file := TensorFile.of(each))}
    values = {name: each.detach().clone() for name, each in weights.items() if name not in files}
    return _LeadersBuild(files, values, _outline(task), draws, torch.get_rng_state())


def _follow(build: _Build, needs_fp32: _NeedsFp32, host: Communicator, rank: int) -> nn.Module:
    """Wait for the leader. Then build with its weights if possible, or else in full."""
    leaders: Any = host.broadcast(None)
    reason, meta = leaders, None
    with contextlib.ExitStack() as stack:
        if isinstance(leaders, _LeadersBuild):
            meta = MetaBuild(leaders.draws, leaders.rng_state)
            try:
                stack.enter_context(_mapping_equal_parameters(list(leaders.files.values())))
                return _build_on_meta(meta, build, needs_fp32, leaders)
            except CannotShare as problem:
                reason = str(problem)
            except Exception as error:  # If sharing is not the cause, the full build raises it again.
                reason = f"the shared build raised {error!r:.120}"
        logger.info(f"parallel: rank {rank} builds its own copy of the model, as {reason}")
        task = _build_in_files(build, needs_fp32)
    if meta is not None and meta.has_leftovers():
        raise ConfigError(
            f"parallel=fsdp built the model on the meta device, and then in full, as {reason}. But a cache or a global "
            "variable still holds a tensor of the first build, or its device. Keep those in the task alone, or call "
            "torch.distributed.barrier() in __init__, which makes each process build in full, once."
        )
    return task


def _build_in_files(build: _Build, needs_fp32: _NeedsFp32) -> nn.Module:
    with model_init.parameters_on_disk():
        task = build()
    if needs_fp32(task):
        parameters.to_master_weights(task, model_init.copy_to_disk)
    model_init.move_parameters_to_disk(task, pretrained_too=False)
    return task


def _build_on_meta(meta: MetaBuild, build: _Build, needs_fp32: _NeedsFp32, leaders: _LeadersBuild) -> nn.Module:
    task = meta.run(build)
    if needs_fp32(task):
        for param in filter(model_init.is_plain, parameters.half_parameters(task).values()):
            replace_values(param, param.detach().to("meta"))
        parameters.to_master_weights(task, Tensor.to)
    outline = _outline(task)
    for name in outline | leaders.outline:
        if outline.get(name) != leaders.outline.get(name):
            raise CannotShare(f"{name} differs between the processes")
    for name, weight in _weights(task).items():
        if name in leaders.files:
            replace_values(weight, leaders.files[name].map())
        elif name in leaders.values and weight.is_meta:
            replace_values(weight, leaders.values[name])
        elif name in leaders.values:
            weight.detach().copy_(leaders.values[name])
    if meta.has_leftovers():
        raise CannotShare("it keeps a large weight's device, or a tensor made from one that is no weight itself")
    return task


def _mapping_equal_parameters(files: list[TensorFile]) -> contextlib.AbstractContextManager[Any]:
    """A context in which a new parameter that has the values of one of the `files` maps that file.

    So those that `from_pretrained` has converted stay off the meta device, and the model can be run in `__init__`.
    """
    mapped = [(file, file.map()) for file in files]

    def map_if_equal(module: nn.Module, name: str, param: Tensor) -> None:
        if not model_init.is_large(param) or model_init.is_pretrained(param):
            return
        file = next((file for file, values in mapped if values.dtype == param.dtype and values.equal(param)), None)
        if file is not None and param.any():  # Zeros may be fresh memory that is about to be initialized.
            param.data = file.map()

    return register_module_parameter_registration_hook(map_if_equal)


def _outline(task: nn.Module) -> dict[str, object]:
    """By name, the weights' types and the modules' numbers and strings, which code that asks `is_meta` may change."""
    found: dict[str, object] = {name: (p.shape, p.dtype, p.requires_grad) for name, p in _weights(task).items()}
    for path, module in task.named_modules(prefix="model"):
        scalars = {name: each for name, each in vars(module).items() if type(each) in (bool, int, float, str)}
        # Ids, as `torch.compile` keeps one, are addresses.
        found |= {f"{path}.{name}": repr(each) for name, each in scalars.items() if not name.endswith("_id")}
    return found


def _weights(task: nn.Module) -> dict[str, Tensor]:
    """The plain parameters and buffers that are on no accelerator."""
    weights = (*task.named_parameters(), *task.named_buffers())
    return {name: each for name, each in weights if model_init.is_plain(each) and (each.is_cpu or each.is_meta)}
