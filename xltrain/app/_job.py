"""One validated run, as plain data that can travel to another process. Needs no torch."""

from __future__ import annotations

import os
import re
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf, read_write
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from xltrain.app._quoting import literal
from xltrain.app._schema import Config
from xltrain.app._startup import program
from xltrain.app._validate import validate
from xltrain.errors import ConfigError

# These would resolve differently, or not at all, when the run is resumed.
_PASSING = re.compile(r"\$\{(now:|hydra:(job|sweep)\.)")


@dataclass(frozen=True)
class Job:
    folder: Path
    config: Config
    values: dict[str, Any]
    """The config with its interpolations resolved."""
    written: dict[str, Any]
    """The config with its interpolations kept, so that they follow later overrides and secrets stay out of files."""
    choices: dict[str, Any]
    overrides: list[str]
    project: Path
    program: str
    command: list[str]
    logging: dict[str, Any] | None
    env: dict[str, str]

    @classmethod
    def from_config(cls, cfg: DictConfig, folder: Path | str | None = None) -> Job:
        """Resolve and validate a composed config. One without a hydra node must be the running Hydra job's."""
        running = HydraConfig.instance().cfg
        try:
            if "hydra" in cfg:
                with read_write(cfg.hydra):
                    cfg.hydra.runtime.output_dir = literal(os.path.abspath(folder or cfg.hydra.run.dir))
                HydraConfig.instance().set_config(cfg)
            hydra: Any = HydraConfig.get()
            keys: list[Any] = [key for key in cfg if key != "hydra"]
            values = {key: _plain(cfg[key], resolve=True) for key in keys}
            written = {key: _plain(node, resolve=False) for key, node in cfg.items_ex(resolve=False, keys=keys)}
            return cls(
                folder=Path(os.path.abspath(folder or hydra.runtime.output_dir)),
                config=_with_absolute_paths(validate(values), Path(hydra.runtime.cwd)),
                values=values,
                written=_pinned(written, values),
                choices={key: value for key, value in hydra.runtime.choices.items() if not key.startswith("hydra/")},
                overrides=_plain(hydra.overrides.task, resolve=False),
                project=Path(hydra.runtime.cwd),
                program=program(),
                command=list(sys.orig_argv),
                logging=_plain(hydra.job_logging, resolve=True),
                env=_plain(hydra.job.env_set, resolve=True),
            )
        except MissingMandatoryValue as error:
            raise ConfigError(f"{error.full_key} has no default. Give it a value: {error.full_key}=...") from None
        except OmegaConfBaseException as error:
            reason = str(error).partition("\n")[0]
            raise ConfigError(f"{error.full_key} cannot be resolved: {reason}. Correct its ${{...}}.") from None
        finally:
            HydraConfig.instance().cfg = running
            if "hydra" in cfg:
                OmegaConf.set_readonly(cfg.hydra, False)  # As it was before `set_config`.

    def resuming(self) -> Job:
        """The same job, carrying on from its folder's newest checkpoint if there is one."""
        return replace(self, config=replace(self.config, resume="auto"))


def _plain(node: Any, resolve: bool) -> Any:
    return (
        OmegaConf.to_container(node, resolve=resolve, throw_on_missing=resolve) if OmegaConf.is_config(node) else node
    )


def _pinned(written: Any, value: Any) -> Any:
    if isinstance(written, dict):
        return {key: _pinned(each, value[key]) for key, each in written.items()}
    if isinstance(written, list):
        return [_pinned(*pair) for pair in zip(written, value, strict=True)]
    return value if isinstance(written, str) and _PASSING.search(written) else written


def _with_absolute_paths(config: Config, cwd: Path) -> Config:
    """`hydra.job.chdir` would change what a relative path means, and no shell expands `resume=~/run`."""

    def absolute(path: str | None, *words: str) -> str | None:
        return path if path is None or path in words else os.path.abspath(cwd / os.path.expanduser(path))

    return replace(
        config,
        resume=absolute(config.resume, "auto"),
        init=absolute(config.init),
        checkpoint=absolute(config.checkpoint, "best", "last"),
    )
