"""Shares a machine's devices and cores among jobs that run side by side."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass

from xltrain.app.config._job import Job
from xltrain.app.config._schema import Accel
from xltrain.app.process import threads_per_process
from xltrain.errors import ConfigError

_VISIBLE = "CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class Grant:
    """What one job holds while it runs."""

    gpus: tuple[str, ...] = ()
    tpu: bool = False


@contextlib.contextmanager
def each_gpu_named_once() -> Iterator[list[str] | None]:
    """Yield the GPUs as the user has listed them, or None if there is no list.

    A GPU that is named twice is offered to two jobs. To CUDA that makes the list invalid, so neither this process
    nor any job may see it so.
    """
    listed = os.environ.get(_VISIBLE)
    if listed is None:
        yield None
        return
    names = [name.strip() for name in listed.split(",")]
    # CUDA reads the list up to its first invalid entry, of which -1 is the usual one.
    names = list(itertools.takewhile(lambda name: name and not name.startswith("-"), names))
    os.environ[_VISIBLE] = ",".join(dict.fromkeys(names))
    try:
        yield names
    finally:
        os.environ[_VISIBLE] = listed


class Devices:
    """`listed_gpus` is what `each_gpu_named_once` gave."""

    def __init__(self, side_by_side: int, listed_gpus: list[str] | None = None) -> None:
        self._side_by_side = side_by_side
        self._listed_gpus = listed_gpus
        self._grants: list[Grant] = []

    def check(self, job: Job) -> None:
        """Refuse a job whose device this machine lacks."""
        accel = job.config.accel
        if isinstance(accel, Accel) and accel.name not in ("auto", "cpu"):
            _choose(accel.name, accel.processes, accel.devices)
        wanted = self._gpus_wanted(job)
        if wanted and wanted > len(set(self._gpus())):
            raise ConfigError(
                f"accel.processes={wanted} needs as many GPUs, but {len(set(self._gpus()))} are visible. Lower it."
            )

    def take(self, job: Job) -> Grant | None:
        """Reserve what the job needs, or return None until other jobs give it back."""
        if len(self._grants) >= self._side_by_side:
            return None
        wanted = self._gpus_wanted(job)
        grant = Grant(self._free_gpus(wanted), self._wants_tpu(job))
        if len(grant.gpus) < wanted or (grant.tpu and any(other.tpu for other in self._grants)):
            return None
        self._grants.append(grant)
        return grant

    def give_back(self, grant: Grant) -> None:
        self._grants.remove(grant)

    def environment(self, grant: Grant) -> dict[str, str]:
        env = {}
        if grant.gpus:
            env[_VISIBLE] = ",".join(grant.gpus)
        if self._side_by_side > 1 and "OMP_NUM_THREADS" not in os.environ:
            env["OMP_NUM_THREADS"] = str(threads_per_process(self._side_by_side))
        return env

    def _gpus(self) -> list[str]:
        if self._listed_gpus is None:
            return [str(index) for index in range(_gpu_count())]
        return self._listed_gpus

    def _free_gpus(self, most: int) -> tuple[str, ...]:
        """Different ones that have a place left, the least used first."""
        if not most:
            return ()
        offered = self._gpus()
        held = [gpu for grant in self._grants for gpu in grant.gpus]
        free = [gpu for gpu in dict.fromkeys(offered) if held.count(gpu) < offered.count(gpu)]
        return tuple(sorted(free, key=held.count)[:most])

    def _gpus_wanted(self, job: Job) -> int:
        """Nothing is shared out to a job that runs alone: it sees every GPU, as a single run does."""
        if not self._shares(job, "gpu") or not self._gpus():
            return 0
        return job.config.accel.processes or 1

    def _wants_tpu(self, job: Job) -> bool:
        """One process owns all of a host's TPU chips."""
        return self._shares(job, "tpu") and (job.config.accel.name == "tpu" or _choose("auto") == "Tpu")

    def _shares(self, job: Job, name: str) -> bool:
        accel = job.config.accel
        return self._side_by_side > 1 and isinstance(accel, Accel) and accel.name in ("auto", name)


@functools.cache
def _choose(name: str, processes: int | None = None, devices: int | None = None) -> str:
    # Imported late: it loads torch, which a sweep on the CPU does not need in this process.
    from xltrain import accel

    return type(accel.choose(name, processes, devices)).__name__


@functools.cache
def _gpu_count() -> int:
    from xltrain import accel

    found = accel.choose("auto")
    if isinstance(found, accel.Gpu):
        return found.processes
    return 0
