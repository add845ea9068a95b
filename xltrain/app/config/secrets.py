"""Keeps secrets out of a config's text. `_utils/redaction.py` recognizes them, and keeps them out of messages.

As soon as a URL is read, its password or signature moves to an environment variable, and `${oc.env:...}` replaces it.
So no file that Hydra, a sweeper or a launcher writes can contain it. The variable is named after the secret's
`identity`: its URL without the secrets, and which part of the URL it is.

A config is `unresolved` while it still has its `${...}` interpolations. A resolver is OmegaConf's `${name:arguments}`.
"""

from __future__ import annotations

import hashlib
import itertools
import os
import re
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from xltrain._utils.redaction import MASK, SECRET_PREFIX, register_secrets, replace_url_secrets
from xltrain._utils.tree import map_leaves
from xltrain._utils.urls import refuse_credentials
from xltrain.app.config.interpolation import literal
from xltrain.app.config.keys import walk

# The colon tells a resolver, which may fetch a secret as `${oc.env:TOKEN}` does, from a reference such as `${a.b}`.
_RESOLVER_CALL = re.compile(r"\$\{.*:", re.DOTALL)
_ENV_CALL = re.compile(r"""\$\{\s*oc\.env\s*:\s*['"]?(\w+)""")
_INTERPOLATION = re.compile(r"(\$\{(?:[^{}]|\$\{[^{}]*\})*\})")
# These resolvers return nothing secret, or a variable that `register_env_secrets` has covered.
_HARMLESS_CALL = re.compile(r"\$\{\s*(now|hydra|run_name|python_version|oc\.(?!env\s*:\s*\$)[\w.]+)\s*:")
_STORAGE_KEYS = ("engine", "engine.remote", "resume", "init", "checkpoint")


def refuse_typed_credentials(overrides: list[str]) -> None:
    """Refuse credentials in a run's or checkpoint's URL on the command line. Call it first: other errors quote it."""
    for line in overrides:
        key, _, value = line.lstrip("+").partition("=")
        if key in _STORAGE_KEYS:
            refuse_credentials(key, value)


def move_secrets_to_env(values: Any) -> Any:
    """A copy of nested dicts and lists, with each secret in their URLs moved to an environment variable."""
    return map_leaves(lambda leaf: replace_url_secrets(leaf, _store_in_env) if isinstance(leaf, str) else leaf, values)


def move_override_secrets_to_env(line: str) -> str:
    """`move_secrets_to_env` for a `key=value` override. Hydra's escapes, such as `\\=`, are undone in the secret."""
    return replace_url_secrets(line, lambda secret, identity: _store_in_env(re.sub(r"\\(\W)", r"\1", secret), identity))


def drop_url_secrets(values: Any) -> Any:
    """As `move_secrets_to_env`, but no variable is set. For stored configs, where old releases left secrets."""

    def drop(leaf: Any) -> Any:
        if not isinstance(leaf, str):
            return leaf
        return replace_url_secrets(leaf, lambda secret, identity: f"${{oc.env:{_variable_name(identity)}}}")

    return map_leaves(drop, values)


def _variable_name(identity: str) -> str:
    return SECRET_PREFIX + hashlib.sha256(identity.encode(errors="replace")).hexdigest()[:8].upper()


def _store_in_env(secret: str, identity: str) -> str:
    """Put `secret` in an environment variable, and return the interpolation that reads it.

    No variable is overwritten: another secret for the same URL gets the suffix `_2`, and so on. The command line is
    read first, so its secret has the plain name, which stored configs refer to.
    """
    first = _variable_name(identity)
    names = itertools.chain([first], (f"{first}_{number}" for number in itertools.count(2)))
    name = next(name for name in names if os.environ.setdefault(name, secret) == secret)
    return f"${{oc.env:{name}}}"


def hide_env_in_hydra_node(hydra: DictConfig) -> None:
    """Keep environment variables' values out of `.hydra/hydra.yaml`, and out of folders named after the overrides."""
    for name in hydra.job.env_copy:
        hydra.job.env_set[name] = f"${{oc.env:{name}}}"
    dirname = dict(hydra.job.items_ex(resolve=False))["override_dirname"]
    hydra.job.override_dirname = _INTERPOLATION.sub(
        lambda call: next(iter(_ENV_CALL.findall(call[0])), call[0]), dirname
    )


def register_env_secrets(unresolved: dict[str, Any]) -> None:
    """Register the environment variables that a config reads, for redaction in messages. Call it before resolving."""
    # A run's folder is no secret, wherever its name comes from.
    searched = unresolved | {"hydra": unresolved["hydra"] | {"run": None, "sweep": None, "overrides": None}}
    names = {name for _, leaf in walk(searched) if isinstance(leaf, str) for name in _ENV_CALL.findall(leaf)}
    for name in names & set(os.environ):
        register_secrets({os.environ[name]: f"${{oc.env:{name}}}"})
        replace_url_secrets(os.environ[name], _register_masked)


def _register_masked(secret: str, identity: str) -> str:
    register_secrets({secret: MASK})
    return secret


def register_resolver_secrets(unresolved: dict[str, Any], resolved: dict[str, Any]) -> None:
    """Register the strings that the user's own resolvers have returned, for redaction in messages."""
    values = dict(walk(resolved))
    for key, leaf in walk(unresolved):
        if not isinstance(leaf, str) or not isinstance(values.get(key), str) or not _RESOLVER_CALL.search(leaf):
            continue
        # The text between the interpolations shows which part of the result each has given.
        parts = _INTERPOLATION.split(leaf)
        found = re.fullmatch("(.*?)".join(map(re.escape, parts[::2])), values[key], re.DOTALL)
        for call, result in zip(parts[1::2], found.groups() if found else (), strict=False):
            if _RESOLVER_CALL.match(call) and not _HARMLESS_CALL.match(call):
                register_secrets({result: call})


def without_secrets(unresolved: dict[str, Any]) -> dict[str, Any]:
    """The config for trackers and sweep tables: references to other keys are resolved, but not calls of resolvers."""
    unresolved = drop_url_secrets(unresolved)
    try:
        cfg = OmegaConf.create(map_leaves(_escape_resolver_calls, unresolved))
        return cast(dict[str, Any], OmegaConf.to_container(cfg, resolve=True))
    except OmegaConfBaseException:  # A reference leads into a resolver's result.
        return unresolved


def _escape_resolver_calls(leaf: Any) -> Any:
    return literal(leaf) if isinstance(leaf, str) and _RESOLVER_CALL.search(leaf) else leaf
