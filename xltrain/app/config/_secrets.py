"""Keeps secrets out of a config's text.

A secret in a typed URL moves to an environment variable as soon as it is read, and `${oc.env:...}` takes its place.
So no file that Hydra, a sweeper or a launcher writes can have it, and from there on all secrets are of one kind.
"""

from __future__ import annotations

import hashlib
import itertools
import os
import re
from typing import Any, cast

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from xltrain._utils import redaction
from xltrain._utils.tree import map_leaves
from xltrain.app.config._keys import walk
from xltrain.app.config._quoting import literal
from xltrain.app.process import SECRET_PREFIX

# A reference to another key has no colon. Any resolver may fetch a secret, as `${oc.env:TOKEN}` does.
_CALL = re.compile(r"\$\{.*:", re.DOTALL)
_VARIABLE = re.compile(r"""\$\{\s*oc\.env\s*:\s*['"]?(\w+)""")
_INTERPOLATION = re.compile(r"(\$\{(?:[^{}]|\$\{[^{}]*\})*\})")
# What these give is the config's own, or is covered by its variable.
_OPEN_CALL = re.compile(r"\$\{\s*(now|hydra|run_name|python_version|oc\.(?!env\s*:\s*\$)[\w.]+)\s*:")


def _variable(identity: str) -> str:
    return SECRET_PREFIX + hashlib.sha256(identity.encode(errors="replace")).hexdigest()[:8].upper()


def _moved(secret: str, identity: str) -> str:
    """A variable that has another value keeps it, so the command line's secret wins over a file's for the same URL."""
    first = _variable(identity)
    names = itertools.chain([first], (f"{first}_{number}" for number in itertools.count(2)))
    name = next(name for name in names if os.environ.setdefault(name, secret) == secret)
    return f"${{oc.env:{name}}}"


def moved_out(values: Any) -> Any:
    """A file's plain `values`, with the secrets of their URLs moved to the environment."""
    return map_leaves(lambda leaf: redaction.in_urls(leaf, _moved) if isinstance(leaf, str) else leaf, values)


def moved_out_of_override(line: str) -> str:
    """Hydra would have taken the backslash out of `\\=`."""
    return redaction.in_urls(line, lambda secret, identity: _moved(re.sub(r"\\(\W)", r"\1", secret), identity))


def left_out(values: Any) -> Any:
    """As `moved_out` gives them, but the secrets are dropped. Earlier releases stored them."""

    def change(leaf: Any) -> Any:
        if not isinstance(leaf, str):
            return leaf
        return redaction.in_urls(leaf, lambda secret, identity: f"${{oc.env:{_variable(identity)}}}")

    return map_leaves(change, values)


def note_variables(written: Any) -> None:
    """Keep the values of the variables that a config reads out of all messages, from before it is resolved."""
    names = {name for _, leaf in walk(written) if isinstance(leaf, str) for name in _VARIABLE.findall(leaf)}
    for name in names & set(os.environ):
        value = os.environ[name]
        redaction.keep_out({value: f"${{oc.env:{name}}}"})
        redaction.in_urls(value, _noted)


def _noted(secret: str, identity: str) -> str:
    redaction.keep_out({secret: redaction.MASK})
    return secret


def note_results(written: Any, resolved: Any) -> None:
    """The same for the text that other resolvers have given."""
    values = dict(walk(resolved))
    for key, leaf in walk(written):
        if not isinstance(leaf, str) or not isinstance(values.get(key), str) or not _CALL.search(leaf):
            continue
        parts = _INTERPOLATION.split(leaf)
        found = re.fullmatch("(.*?)".join(map(re.escape, parts[::2])), values[key], re.DOTALL)
        for call, result in zip(parts[1::2], found.groups() if found else (), strict=False):
            if _CALL.match(call) and not _OPEN_CALL.match(call):
                redaction.keep_out({result: call})


def with_variables_named(text: str) -> str:
    """`text` with each variable's name in place of its `${oc.env:...}`, so that it can be a folder's name."""
    return _INTERPOLATION.sub(lambda call: next(iter(_VARIABLE.findall(call[0])), call[0]), text)


def without_secrets(written: dict[str, Any]) -> dict[str, Any]:
    """The config with its references to other keys resolved, and its calls of resolvers as they were written."""
    written = left_out(written)
    try:
        return cast(dict[str, Any], OmegaConf.to_container(OmegaConf.create(map_leaves(_inert, written)), resolve=True))
    except OmegaConfBaseException:  # A reference leads into what a resolver gives.
        return written


def _inert(leaf: Any) -> Any:
    if isinstance(leaf, str) and _CALL.search(leaf):
        return literal(leaf)
    return leaf
