"""`mode=find_batch_size`: doubles the batch size until a trial runs out of memory, and then bisects.

Each trial is a child process, so it starts with all of the device's memory, and can be killed. A host that runs out of
memory raises no error, so this process watches how much is left.
"""

from __future__ import annotations

import bisect
import contextlib
import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from omegaconf import OmegaConf

from xltrain._utils.console import logger
from xltrain.app.config.job import Job
from xltrain.app.config.keys import did_you_mean, flatten
from xltrain.app.launch.local_ranks import describe_exit
from xltrain.app.launch.rendezvous import is_launched
from xltrain.app.process import FAILED, REFUSED
from xltrain.app.run.output import run_logging
from xltrain.errors import ConfigError, XltrainError

_KEYS = ("dataset.batch_size", "dataset.train.batch_size", "loader.batch_size")
_POLL_SECONDS = 0.005
_MEMINFO, _OWN_CGROUPS, _CGROUPS = Path("/proc/meminfo"), Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_OUT_OF_MEMORY, _TOO_LITTLE_DATA = "out of memory", "more than the data can fill"

ChildCommand = Callable[[Job], contextlib.AbstractContextManager[list[str]]]


@dataclass(frozen=True)
class Fit:
    """A trial that has ended well: the size of its largest batch, and what it ran on."""

    samples: int
    bytes: int
    processes: int
    devices: int
    data_ranks: int
    """How many processes have batches of their own."""


def find_batch_size(job: Job, child_command: ChildCommand) -> int:
    """Search, and print the override to type. Returns the exit status, which is 1 if no size fits."""
    if is_launched():
        raise ConfigError(
            "mode=find_batch_size starts new processes for each size, so it cannot run under torchrun or srun. Run it "
            "alone on one host, with accel.processes=N."
        )
    if not _MEMINFO.exists():
        raise ConfigError("mode=find_batch_size needs Linux, where it can watch the host's memory. Try sizes by hand.")
    key, start = _choose_key(job)

    def attempt(size: int, some_fit: bool) -> Fit | str:
        outcome = _run_trial(_with_size(job, key, size), child_command, some_fit)
        logger.info(f"find_batch_size: {size:,} {'fits' if isinstance(outcome, Fit) else f'is {outcome}'}")
        return outcome

    with run_logging(rank=0):
        limit = job.config.find_batch_size.limit
        logger.info(f"find_batch_size: trying {key} up to {limit:,}")
        size, reason = search(attempt, key, start, limit, job.config.engine.global_batch_size)
        if not size:
            logger.info("No batch size fits. Try engine.recompute=true, engine.precision=bf16 or parallel=fsdp.")
            return FAILED
        logger.info(f"Largest that fits: {key}={size} ({reason})")
    return 0


def search(
    attempt: Callable[[int, bool], Fit | str], key: str, start: int, limit: int, global_batch: int | None
) -> tuple[int, str]:
    """The largest size that fits, or 0; and what stands in the way of a larger one."""
    sizes: Sequence[int] = range(1, limit + 1)
    reason, failed, best, best_fit, wanted = "find_batch_size.limit allows no more", False, 0, None, start
    if global_batch is not None:
        sizes = [size for size in range(1, min(limit, global_batch) + 1) if global_batch % size == 0]
        reason = "engine.global_batch_size and find_batch_size.limit allow no more"
    while sizes := sizes[bisect.bisect(sizes, best) :]:
        index = max(bisect.bisect(sizes, wanted) - 1, 0)
        size = sizes[index]
        outcome = attempt(size, best_fit is not None)
        if isinstance(outcome, str):
            sizes, failed, reason = sizes[:index], True, f"{size} is {outcome}"
        elif key == "loader.batch_size" and 0 < outcome.samples < size and global_batch is None:
            return outcome.samples, "the data fills no larger batch"
        elif best_fit is not None and size >= 2 * best and outcome == best_fit:
            return best, f"{size} gave no larger batches: the data fills none, or find_batch_size.key must name another"
        else:
            if best_fit is None:
                sizes = _suited_to_devices(sizes, outcome, global_batch)
            best, best_fit = size, outcome
        wanted = (best + sizes[-1] + 1) // 2 if failed and sizes else 2 * best
    return best, reason


def _suited_to_devices(sizes: Sequence[int], fit: Fit, global_batch: int | None) -> Sequence[int]:
    """The sizes that leave no process idle, and that XLA can divide evenly among a process's devices."""
    multiple = fit.devices // fit.processes
    if global_batch is None:
        return sizes[multiple - 1 :: multiple]
    return [size for size in sizes if size % multiple == 0 and size * fit.data_ranks <= global_batch]


def _choose_key(job: Job) -> tuple[str, int]:
    """The key that sets the size of a training batch, and its value."""
    sizes = {key: value for key, value in flatten(job.resolved).items() if type(value) is int and value > 0}
    if job.has_datamodule:  # It makes its own loaders.
        sizes = {key: value for key, value in sizes.items() if not key.startswith("loader.")}
    given = job.config.find_batch_size.key
    for key in _KEYS if given is None else (given,):
        if key in sizes:
            return key, sizes[key]
    choices = did_you_mean(given or "", [key for key in sizes if key.startswith(("dataset.", "loader.", "vars."))])
    if given is not None:
        raise ConfigError(f"find_batch_size.key={given} must name a key whose value is a whole number. {choices}")
    raise ConfigError(
        "mode=find_batch_size finds neither loader.batch_size nor dataset.batch_size. Name the key that sets the size "
        f"of a batch, as find_batch_size.key=... {choices}"
    )


def _with_size(job: Job, key: str, size: int) -> Job:
    """The job as if `key=size` had been typed, so that all that refers to the key follows it."""
    cfg = OmegaConf.create(job.unresolved)
    OmegaConf.update(cfg, key, size)
    trial = Job.from_config(cfg, job.folder)
    return replace(trial, config=replace(trial.config, resume=job.config.resume), origins=job.origins.with_typed(key))


def _run_trial(job: Job, child_command: ChildCommand, some_fit: bool) -> Fit | str:
    """The trial's result, or why its size is too large. Any other failure is raised, with the trial's output."""
    with tempfile.TemporaryDirectory(prefix="xltrain-") as scratch:
        folder = Path(scratch)
        marker, output = folder / "out-of-memory", folder / "output"
        reserve = (1 - job.config.find_batch_size.host_memory) * available_memory()
        with child_command(replace(job, trial_folder=folder)) as command, _started(command, output) as child:
            while child.poll() is None and not marker.exists():
                if available_memory() < reserve:
                    return f"{_OUT_OF_MEMORY} on the host"
                time.sleep(_POLL_SECONDS)
        text = output.read_text(errors="replace").strip()
        killed = -signal.SIGKILL  # By the kernel, if the memory went faster than it was watched.
        if marker.exists() or child.returncode == killed or describe_exit(killed) in text:
            return _OUT_OF_MEMORY
        if child.returncode == 0:
            found = json.loads((folder / "result.json").read_text())
            return Fit(found["samples"], found["bytes"], found["processes"], found["devices"], found["data_ranks"])
        if some_fit and (folder / "data-error").exists():
            logger.info(text.rpartition("\n")[2].removeprefix("Error: "))
            return _TOO_LITTLE_DATA
        kind = ConfigError if child.returncode == REFUSED else XltrainError
        raise kind(f"The trial {describe_exit(child.returncode)}, though not for lack of memory:\n{text}")


@contextlib.contextmanager
def _started(command: list[str], output: Path) -> Iterator[subprocess.Popen[bytes]]:
    """Afterwards, kill what is left of the trial: the child and its ranks, each with its loader's workers."""
    with open(output, "wb") as file:
        child = subprocess.Popen(command, stdout=file, stderr=subprocess.STDOUT, start_new_session=True)
    try:
        yield child
    finally:
        groups = {child.pid, *(int(each.stem) for each in output.parent.glob("*.pid"))}
        for group in groups:
            with contextlib.suppress(OSError):
                os.killpg(group, signal.SIGKILL)
        child.wait()
        _wait_for_exit(groups)


def _wait_for_exit(groups: set[int], seconds: float = 5) -> None:
    """The next trial needs the memory that these process groups hold."""
    deadline = time.monotonic() + seconds
    for group in groups:
        with contextlib.suppress(OSError):
            while time.monotonic() < deadline:
                os.killpg(group, 0)
                time.sleep(_POLL_SECONDS)


def available_memory() -> int:
    """The bytes that this process may still take: of the host, and within the limits of its container or Slurm job."""
    left = [_read_counters(_MEMINFO)["MemAvailable:"] * 1024]
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers:  # cgroup v2
            root, limit, usage, cache = _CGROUPS, "memory.max", "memory.current", "inactive_file"
        elif "memory" in controllers.split(","):
            root, limit, usage = _CGROUPS / "memory", "memory.limit_in_bytes", "memory.usage_in_bytes"
            cache = "total_inactive_file"
        else:
            continue
        own = Path(path.lstrip("/"))
        for group in (root / each for each in (own, *own.parents)):
            with contextlib.suppress(OSError, ValueError):  # A group without a limit has no such file, or says "max".
                unused = int((group / limit).read_text()) - int((group / usage).read_text())
                left.append(unused)
                left[-1] += _read_counters(group / "memory.stat").get(cache, 0)
    return min(left)


def _read_counters(file: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, file.read_text().splitlines())}
