"""The resolvers behind `${name:...}`: xltrain's, and those that a project's modules register when imported."""

from __future__ import annotations

import contextlib
import re
from typing import Any

from omegaconf import DictConfig, OmegaConf

from xltrain.app.config._keys import walk
from xltrain.app.config._locate import locate
from xltrain.app.config._refusals import resolving
from xltrain.app.process import gc_paused
from xltrain.errors import ConfigError

# A name may itself be interpolated, as in `${${vars.kind}:3}`, and then only the colon shows.
_CALL = re.compile(r"\$\{\s*([\w.-]+|[\w.-]*\$\{[^:{}]*\}[\w.-]*)\s*:")
_IMPORTED_KEYS = ("._target_", ".collate_fn", ".worker_init_fn")
_LIBRARIES = ("hydra.", "hydra_plugins.", "optuna.", "torch.", "xltrain.")


def _run_name(*, _root_: DictConfig) -> str:
    choices = _root_.hydra.runtime.choices
    return str(choices.get("experiment") or choices.get("model") or "default")


# At import, so that a process that unpickles the config loader has it too.
OmegaConf.register_new_resolver("run_name", _run_name, replace=True)


def import_missing(cfg: DictConfig, written: Any) -> None:
    """Import the modules that `cfg` names, until every resolver that it calls is known. `written` is its plain form.

    Most configs call none of their own, and are checked without importing anything.
    """
    texts = {key: value for key, value in walk(written) if isinstance(value, str)}
    called = {name for text in texts.values() for name in _CALL.findall(text)}
    for key, name in texts.items():
        if not key.endswith(_IMPORTED_KEYS) or name.startswith(_LIBRARIES):
            continue
        if all(map(OmegaConf.has_resolver, called)):
            return
        # A wrong name is refused if and when its node is built.
        with contextlib.suppress(ConfigError):
            if "${" in name:
                with resolving():
                    name = OmegaConf.select(cfg, key)
            with gc_paused():
                locate(name, key)
