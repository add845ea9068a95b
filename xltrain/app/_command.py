"""Hydra's flags, and the choice between one run and a sweep."""

from __future__ import annotations

from pathlib import Path
from typing import cast

from hydra._internal.utils import get_args_parser
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import OmegaConf

from xltrain.app import _compose, _resume, _single
from xltrain.app._nearest import remedy
from xltrain.app._overrides import as_typed, parse
from xltrain.app._quoting import literal
from xltrain.errors import ConfigError


def main(argv: list[str]) -> int:
    parser = get_args_parser()
    parser.prog = "xltrain"
    args, others = parser.parse_known_args(argv)
    if flags := [each for each in others if each.startswith("-")]:
        raise ConfigError(f"{flags[0]} is not a flag. Settings are written key=value, as in engine.max_epochs=3.")
    sweep = args.multirun or "hydra.mode=MULTIRUN" in argv
    overrides = [as_typed(line, sweep) for line in [*args.overrides, *others]]
    name = args.config_name or "config"
    hydra = _compose.start([Path(folder) for folder in (args.config_path, args.config_dir) if folder])
    loader = cast(_compose.Loader, hydra.config_loader)

    if args.hydra_help:
        hydra.hydra_help(name, parser, args)
    elif args.info:
        hydra.show_info(args.info, name, overrides)
    elif args.shell_completion:
        hydra.shell_completion(name, overrides)
    elif args.cfg:
        _show(_resume.plan(loader, name, overrides), args.cfg, args.package, args.resolve)
    else:
        # A config file may be what asks for a sweep. Looking costs a composition, so only where it can matter.
        if not sweep and any(parse(line).is_sweep_override() for line in overrides):
            sweep = hydra.get_mode(name, overrides) == RunMode.MULTIRUN
        if not sweep:
            plan = _resume.plan(loader, name, overrides)
            if plan.cfg.hydra.mode != RunMode.MULTIRUN:
                return _single.run(hydra, plan, overrides)
        from xltrain.app import sweep as sweeps

        return sweeps.main(hydra, name, overrides)
    return 0


def _show(plan: _resume.Plan, part: str, package: str | None, resolve: bool) -> None:
    cfg = plan.cfg
    cfg.hydra.runtime.output_dir = literal(str(plan.folder))
    HydraConfig.instance().set_config(cfg)
    keys = [str(key) for key in cfg if part == "all" or (key == "hydra") == (part == "hydra")]
    with _compose.refusals():
        whole = package in (None, "_global_")
        node = OmegaConf.masked_copy(cfg, keys) if whole else OmegaConf.select(cfg, str(package))
        if node is None:
            raise ConfigError(f"--package {package} is not in the config. {remedy(str(package), map(str, cfg))}")
        print(OmegaConf.to_yaml(node, resolve=resolve).rstrip() if OmegaConf.is_config(node) else node)
