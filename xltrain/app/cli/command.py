"""Every command that needs Hydra: parses its flags, then prints a config, or starts one run or a sweep."""

from __future__ import annotations

import functools
import sys
from pathlib import Path

from hydra.types import RunMode
from omegaconf import OmegaConf

from xltrain._compat.hydra import argument_parser, print_completion, print_hydra_help, print_info
from xltrain.app.cli.single_run import ranks_from_srun, run_as_rank, run_single
from xltrain.app.config.compose import ProjectLoader, composing, start_hydra
from xltrain.app.config.interpolation import resolving
from xltrain.app.config.job import as_running
from xltrain.app.config.keys import did_you_mean
from xltrain.app.config.overrides import parse_override, quote_if_needed
from xltrain.app.config.resume import ComposedRun, compose_run
from xltrain.app.config.secrets import move_override_secrets_to_env, refuse_typed_credentials
from xltrain.app.launch.rendezvous import env_world_size
from xltrain.errors import ConfigError


def run_command(argv: list[str]) -> int:
    """Carry out a command line of Hydra's flags and overrides, and return the exit status."""
    refuse_typed_credentials(argv)
    parser = argument_parser()
    parser.prog = "xltrain"
    args, others = parser.parse_known_args(argv)
    flags = [each for each in others if each.startswith("-")]
    if flags:
        raise ConfigError(f"{flags[0]} is not a flag. Settings are written key=value, as in engine.max_epochs=3.")
    sweep = args.multirun or "hydra.mode=MULTIRUN" in argv
    overrides = _without_secrets([*args.overrides, *others], sweep)
    name = args.config_name or "config"
    loader = start_hydra([Path(folder) for folder in (args.config_path, args.config_dir) if folder])

    if args.hydra_help:
        print_hydra_help(name, parser, args)
    elif args.info:
        with composing():
            print_info(args.info, name, overrides)
    elif args.shell_completion:
        print_completion(name, overrides)
    elif args.cfg:
        _print_config(compose_run(loader, name, overrides), args.cfg, args.package, args.resolve)
    elif sweep or _files_ask_for_a_sweep(loader, name, overrides):
        return _sweep(loader, name, overrides)
    else:
        return _run_or_sweep(loader, name, overrides)
    return 0


def _without_secrets(lines: list[str], sweep: bool) -> list[str]:
    """The overrides, with their secrets moved to environment variables. W&B records `sys.argv`, so that changes too."""
    overrides = []
    for line in lines:
        typed = quote_if_needed(line, sweep)
        overrides.append(move_override_secrets_to_env(typed))
        if overrides[-1] != typed:
            for arguments in (sys.argv, sys.orig_argv):
                arguments[:] = [overrides[-1] if each == line else each for each in arguments]
    return overrides


def _files_ask_for_a_sweep(loader: ProjectLoader, name: str, overrides: list[str]) -> bool:
    """Whether a config file sets `hydra.mode=MULTIRUN`. That costs a composition, so ask only if values are listed."""
    lists_values = any(parse_override(line).is_sweep_override() for line in overrides)
    return lists_values and loader.asks_for_sweep(name, overrides)


def _sweep(loader: ProjectLoader, name: str, overrides: list[str]) -> int:
    from xltrain.app.sweep.runner import run_sweep

    return run_sweep(loader, name, overrides)


def _run_or_sweep(loader: ProjectLoader, name: str, overrides: list[str]) -> int:
    """A command without `-m` is one run, unless its composed config turns out to ask for a sweep."""
    compose = functools.partial(compose_run, loader, name, overrides)
    with ranks_from_srun(loader, name, overrides, compose):
        if env_world_size() > 1:
            return run_as_rank(loader, compose, overrides)
    composed = compose()
    if composed.cfg.hydra.mode == RunMode.MULTIRUN:
        return _sweep(loader, name, overrides)
    return run_single(loader, composed, overrides)


def _print_config(composed: ComposedRun, part: str, package: str | None, resolve: bool) -> None:
    """`--cfg PART [--package KEY] [--resolve]`."""
    cfg = composed.cfg
    with resolving(), as_running(cfg, composed.folder):
        if package in (None, "_global_"):
            keys = [str(key) for key in cfg if part == "all" or (key == "hydra") == (part == "hydra")]
            node = OmegaConf.masked_copy(cfg, keys)
        else:
            node = OmegaConf.select(cfg, str(package))
        if node is None:
            raise ConfigError(f"--package {package} is not in the config. {did_you_mean(str(package), map(str, cfg))}")
        text = str(node)
        if OmegaConf.is_config(node):
            text = OmegaConf.to_yaml(node, resolve=resolve).rstrip()
    print(text)
