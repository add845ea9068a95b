"""Every command that needs Hydra: parses its flags, then prints a config, or starts one run or a sweep."""

from __future__ import annotations

import functools
import sys
from pathlib import Path
from typing import cast

from hydra._internal.hydra import Hydra
from hydra._internal.utils import get_args_parser
from hydra.types import RunMode
from omegaconf import OmegaConf

from xltrain.app.cli.single_run import ranks_from_srun, run_as_rank, run_single
from xltrain.app.config import _hydra, _remote, _resume, _secrets
from xltrain.app.config._job import as_running
from xltrain.app.config._loader import ProjectLoader
from xltrain.app.config._overrides import as_typed, parse
from xltrain.app.config._refusals import composing, resolving
from xltrain.app.config._remedy import remedy
from xltrain.app.launch.rendezvous import env_world_size
from xltrain.errors import ConfigError


def run_command(argv: list[str]) -> int:
    """Carry out a command line of Hydra's flags and overrides, and return the exit status."""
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
    """The overrides, with their secrets moved to environment variables. W&B records `sys.argv`, so that changes too."""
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
    """Whether a config file sets `hydra.mode=MULTIRUN`. That costs a composition, so ask only if values are listed."""
    lists_values = any(parse(line).is_sweep_override() for line in overrides)
    return lists_values and hydra.get_mode(name, overrides) == RunMode.MULTIRUN


def _sweep(hydra: Hydra, name: str, overrides: list[str]) -> int:
    from xltrain.app.sweep.runner import run_sweep

    return run_sweep(hydra, name, overrides)


def _run_or_sweep(hydra: Hydra, name: str, overrides: list[str]) -> int:
    """A command without `-m` is one run, unless its composed config turns out to ask for a sweep."""
    compose = functools.partial(_resume.compose, _loader(hydra), name, overrides)
    with ranks_from_srun(_loader(hydra), name, overrides, compose):
        if env_world_size() > 1:
            return run_as_rank(hydra, compose, overrides)
    composed = compose()
    if composed.cfg.hydra.mode == RunMode.MULTIRUN:
        return _sweep(hydra, name, overrides)
    return run_single(hydra, composed, overrides)


def _print_config(composed: _resume.Composed, part: str, package: str | None, resolve: bool) -> None:
    """`--cfg PART [--package KEY] [--resolve]`."""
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
