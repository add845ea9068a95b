"""Hydra's flags, and the choice between one run and a sweep."""

from __future__ import annotations

import contextlib
import functools
import sys
from pathlib import Path
from typing import cast

from hydra._internal.hydra import Hydra
from hydra._internal.utils import get_args_parser
from hydra.types import RunMode
from omegaconf import OmegaConf

from xltrain.app.cli.single_run import config_fingerprint, run_as_rank, run_single
from xltrain.app.config import _hydra, _remote, _resume, _secrets
from xltrain.app.config._job import as_running
from xltrain.app.config._loader import ProjectLoader
from xltrain.app.config._overrides import as_typed, parse
from xltrain.app.config._refusals import composing, resolving
from xltrain.app.config._remedy import remedy
from xltrain.app.launch.rendezvous import env_world_size
from xltrain.app.launch.slurm import SrunTask, join_srun_tasks
from xltrain.errors import ConfigError


def run_command(argv: list[str]) -> int:
    _remote.refuse_typed_credentials(argv)
    parser = get_args_parser()
    parser.prog = "xltrain"
    args, others = parser.parse_known_args(argv)
    flags = [each for each in others if each.startswith("-")]
    if flags:
        raise ConfigError(f"{flags[0]} is not a flag. Settings are written key=value, as in engine.max_epochs=3.")
    sweep = args.multirun or "hydra.mode=MULTIRUN" in argv
    overrides = _without_secrets([*args.overrides, *others], sweep)
    name = args.config_name or "config"
    hydra = _hydra.start([Path(folder) for folder in (args.config_path, args.config_dir) if folder])

    if args.hydra_help:
        hydra.hydra_help(name, parser, args)
    elif args.info:
        with composing():
            hydra.show_info(args.info, name, overrides)
    elif args.shell_completion:
        hydra.shell_completion(name, overrides)
    elif args.cfg:
        _print_config(_resume.compose(_loader(hydra), name, overrides), args.cfg, args.package, args.resolve)
    elif sweep or _files_ask_for_a_sweep(hydra, name, overrides):
        return _sweep(hydra, name, overrides)
    else:
        return _run_or_sweep(hydra, name, overrides)
    return 0


def _without_secrets(lines: list[str], sweep: bool) -> list[str]:
    """The overrides for the typed `lines`. W&B records `sys.argv`, so their secrets leave that too."""
    overrides = []
    for line in lines:
        typed = as_typed(line, sweep)
        overrides.append(_secrets.moved_out_of_override(typed))
        if overrides[-1] != typed:
            for arguments in (sys.argv, sys.orig_argv):
                arguments[:] = [overrides[-1] if each == line else each for each in arguments]
    return overrides


def _loader(hydra: Hydra) -> ProjectLoader:
    return cast(ProjectLoader, hydra.config_loader)


def _files_ask_for_a_sweep(hydra: Hydra, name: str, overrides: list[str]) -> bool:
    """Looking costs a composition, so only where the overrides could not be composed as one run's."""
    lists_values = any(parse(line).is_sweep_override() for line in overrides)
    return lists_values and hydra.get_mode(name, overrides) == RunMode.MULTIRUN


def _sweep(hydra: Hydra, name: str, overrides: list[str]) -> int:
    from xltrain.app.sweep.runner import run_sweep

    return run_sweep(hydra, name, overrides)


def _run_or_sweep(hydra: Hydra, name: str, overrides: list[str]) -> int:
    compose = functools.partial(_resume.compose, _loader(hydra), name, overrides)
    task = SrunTask.of_this_process()
    with contextlib.ExitStack() as stack:
        if task is not None:
            stack.enter_context(join_srun_tasks(task, config_fingerprint(_loader(hydra), name, overrides)))
        if env_world_size() > 1:
            return run_as_rank(hydra, compose, overrides)
    composed = compose()
    if composed.cfg.hydra.mode == RunMode.MULTIRUN:
        return _sweep(hydra, name, overrides)
    return run_single(hydra, composed, overrides)


def _print_config(composed: _resume.Composed, part: str, package: str | None, resolve: bool) -> None:
    cfg = composed.cfg
    with resolving(), as_running(cfg, composed.folder):
        if package in (None, "_global_"):
            keys = [str(key) for key in cfg if part == "all" or (key == "hydra") == (part == "hydra")]
            node = OmegaConf.masked_copy(cfg, keys)
        else:
            node = OmegaConf.select(cfg, str(package))
        if node is None:
            raise ConfigError(f"--package {package} is not in the config. {remedy(str(package), map(str, cfg))}")
        text = str(node)
        if OmegaConf.is_config(node):
            text = OmegaConf.to_yaml(node, resolve=resolve).rstrip()
    print(text)
