"""One run on ranks that torchrun or Slurm started. They may share no disk, so rank 0 looks, and tells the others."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from hydra._internal.hydra import Hydra
from hydra.core.utils import setup_globals
from hydra.types import RunMode
from omegaconf import OmegaConf

from xltrain.app.cli import _single
from xltrain.app.config._job import Job, as_running, resolved
from xltrain.app.config._loader import ProjectLoader
from xltrain.app.config._refusals import resolving
from xltrain.app.config._resume import Composed, EarlierRun
from xltrain.app.launch import _place, _start
from xltrain.app.launch._meeting import Meeting
from xltrain.app.process import REFUSED, print_error
from xltrain.errors import ConfigError, PeerError

_WAIT_SECONDS = 1800.0
# A rank 0 that has refused the command may be the only one that was started.
_WAIT_TO_TELL_SECONDS = 60.0

Compose = Callable[[EarlierRun | None], Composed]


@dataclass(frozen=True)
class _Decision:
    """All that rank 0 has read from its disk. Each rank adds its own overrides and resolves its own `${oc.env:}`."""

    folder: Path
    earlier: EarlierRun
    resume: str | None
    init: str | None
    checkpoint: str | None


def run(hydra: Hydra, compose: Compose, overrides: list[str]) -> int:
    if _place.rank() == 0:
        return _lead(hydra, compose, overrides)
    return _follow(compose)


def _lead(hydra: Hydra, compose: Compose, overrides: list[str]) -> int:
    meetings: list[Meeting] = []

    def announce(job: Job) -> None:
        os.environ.update(job.env)
        meetings.append(Meeting(_WAIT_SECONDS))
        config = job.config
        meetings[0].exchange(_Decision(job.folder, composed.earlier, config.resume, config.init, config.checkpoint))
        _raise_any(meetings[0].exchange(None))

    try:
        composed = compose(None)
        if composed.cfg.hydra.mode == RunMode.MULTIRUN:
            raise ConfigError("A sweep cannot run under torchrun: it starts its own processes. Use accel.processes=N.")
        return _single.run(hydra, composed, overrides, announce)
    except ConfigError as error:
        print_error(f"Error: {error}")
        if not meetings:
            with contextlib.suppress(PeerError):
                Meeting(_WAIT_TO_TELL_SECONDS).exchange(error)
        return REFUSED


def _follow(compose: Compose) -> int:
    # Meeting imports torch, which reads some variables only then.
    with contextlib.suppress(ConfigError), resolving():
        os.environ.update(compose(EarlierRun()).cfg.hydra.job.env_set)
    meeting = Meeting(_WAIT_SECONDS)
    answers = meeting.exchange(None)
    _raise_any(answers)
    decision: _Decision = answers[0]
    try:
        job = Job.from_config(compose(decision.earlier).cfg, decision.folder)
    except ConfigError as error:
        meeting.exchange(error)
        raise
    _raise_any(meeting.exchange(None))
    if job.config.mode == "check":
        return 0
    os.environ.update(job.env)
    config = replace(job.config, resume=decision.resume, init=decision.init, checkpoint=decision.checkpoint)
    return _start.run(replace(job, config=config))


def _raise_any(answers: list[object]) -> None:
    for rank, answer in enumerate(answers):
        if isinstance(answer, ConfigError):
            raise ConfigError(f"On rank {rank}: {answer}")


def fingerprint(loader: ProjectLoader, name: str, overrides: list[str]) -> str | None:
    """Equal for processes that were given the same config and folder. None if the command is not for several ranks."""
    # Processes start in different seconds.
    OmegaConf.register_new_resolver("now", lambda pattern: pattern, replace=True)
    try:
        cfg = loader.load(name, overrides)
        with resolving(), as_running(cfg, None) as hydra:
            given = [resolved(cfg), hydra.runtime.output_dir, dict(hydra.job.env_set)]
            if cfg.get("mode") == "check" or hydra.mode == RunMode.MULTIRUN:
                return None
    except ConfigError:
        # It may only make sense on top of a saved config. If it is wrong, the ranks will say so.
        given = [overrides]
    finally:
        setup_globals()
    return hashlib.sha256(json.dumps([os.getcwd(), given], default=repr).encode()).hexdigest()
