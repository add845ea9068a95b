"""Shares a machine's devices and cores among jobs that run side by side."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass

from xltrain.app._job import Job
from xltrain.app._startup import threads_each
from xltrain.errors import ConfigError


@dataclass(frozen=True)
class Grant:
    """What one job holds while it runs."""

    gpus: tuple[str, ...] = ()
    tpu: bool = False


class Devices:
    def __init__(self, side_by_side: int) -> None:
        self._side_by_side = side_by_side
        self._grants: list[Grant] = []

    def check(self, job: Job) -> None:
        """Refuse a job whose device this machine lacks."""
        accel = job.config.accel
        if accel.name not in ("auto", "cpu"):
            _choose(accel.name, accel.processes, accel.devices)
        if (wanted := self._gpus_wanted(job)) and wanted > len(_visible_gpus()):
            raise ConfigError(
                f"accel.processes={wanted} needs as many GPUs, but {len(_visible_gpus())} are visible. Lower it."
            )

    def take(self, job: Job) -> Grant | None:
        """Reserve what the job needs, or return None until other jobs give it back."""
        if len(self._grants) >= self._side_by_side:
            return None
        # A list, since naming a GPU twice in CUDA_VISIBLE_DEVICES offers it to two jobs.
        free = list(_visible_gpus()) if (wanted := self._gpus_wanted(job)) else []
        for gpu in (gpu for grant in self._grants for gpu in grant.gpus if wanted):
            free.remove(gpu)
        grant = Grant(tuple(dict.fromkeys(free))[:wanted], self._wants_tpu(job))
        if len(grant.gpus) < wanted or (grant.tpu and any(other.tpu for other in self._grants)):
            return None
        self._grants.append(grant)
        return grant

    def give_back(self, grant: Grant) -> None:
        self._grants.remove(grant)

    def environment(self, grant: Grant) -> dict[str, str]:
        env = {"CUDA_VISIBLE_DEVICES": ",".join(grant.gpus)} if grant.gpus else {}
        if self._side_by_side > 1 and "OMP_NUM_THREADS" not in os.environ:
            env["OMP_NUM_THREADS"] = str(threads_each(self._side_by_side))
        return env

    def _gpus_wanted(self, job: Job) -> int:
        """Nothing is shared out to a job that runs alone: it sees every GPU, as a single run does."""
        accel = job.config.accel
        if self._side_by_side == 1 or accel.name not in ("auto", "gpu") or not _visible_gpus():
            return 0
        return accel.processes or 1

    def _wants_tpu(self, job: Job) -> bool:
        """One process owns all of a host's TPU chips."""
        name = job.config.accel.name
        return self._side_by_side > 1 and (name == "tpu" or (name == "auto" and _choose("auto") == "Tpu"))


@functools.cache
def _choose(name: str, processes: int | None = None, devices: int | None = None) -> str:
    # Imported late: it loads torch, which a sweep on the CPU does not need in this process.
    from xltrain import accel

    return type(accel.choose(name, processes, devices)).__name__


def _visible_gpus() -> list[str]:
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return [str(index) for index in range(_gpu_count())]
    names = [name.strip() for name in listed.split(",")]
    # CUDA reads the list up to its first invalid entry, of which -1 is the usual one.
    return names[: next((n for n, name in enumerate(names) if not name or name.startswith("-")), len(names))]


@functools.cache
def _gpu_count() -> int:
    from xltrain import accel

    found = accel.choose("auto")
    return found.processes if isinstance(found, accel.Gpu) else 0
