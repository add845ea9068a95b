"""OmegaConf's `${...}`: resolves it within the limits, finds the resolvers that it calls, and escapes it in text."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

from omegaconf import DictConfig, Node, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException, UnsupportedInterpolationType

from xltrain._compat.hydra import dotted_key, intercepting_interpolations
from xltrain._utils.redaction import SECRET_PREFIX
from xltrain._utils.tree import map_leaves
from xltrain.app.config import limits
from xltrain.app.config.imports import locate
from xltrain.app.config.keys import walk
from xltrain.app.process import gc_paused
from xltrain.errors import ConfigError

# A resolver's name may itself be interpolated, as in `${${vars.kind}:3}`, and then only the colon marks the call.
_RESOLVER_CALL = re.compile(r"\$\{\s*([\w.-]+|[\w.-]*\$\{[^:{}]*\}[\w.-]*)\s*:")
_IMPORTED_KEYS = ("._target_", ".collate_fn", ".worker_init_fn")
_LIBRARIES = ("hydra.", "hydra_plugins.", "optuna.", "torch.", "xltrain.")


@contextlib.contextmanager
def resolving() -> Iterator[None]:
    """Wrap code that reads a composed config's values: enforces the limits, and turns errors into `ConfigError`s."""
    try:
        with limiting_interpolations():
            yield
    except MissingMandatoryValue as error:
        raise ConfigError(f"{error.full_key} has no default. Give it a value: {error.full_key}=...") from None
    except OmegaConfBaseException as error:
        reason = str(error).partition("\n")[0]
        advice = "Correct its ${...}."
        if SECRET_PREFIX in reason:
            advice = "It stands for a URL's password or signature, which is never saved. Give the whole URL again."
        if isinstance(error, UnsupportedInterpolationType):
            advice = "Correct the name, or register the resolver in a module that one of the config's _target_s names."
        raise ConfigError(f"{error.full_key} cannot be resolved: {reason}. {advice}") from None


@contextlib.contextmanager
def limiting_interpolations() -> Iterator[None]:
    """Raise a `ConfigError` if the interpolations that the block resolves loop, or expand past the limits."""
    counter = _InterpolationCounter()
    try:
        with intercepting_interpolations(counter.evaluate):
            yield
    except _LimitExceeded as error:
        raise ConfigError(str(error)) from None
    except ConfigError:
        raise
    except Exception as error:
        # OmegaConf and Hydra wrap the exceptions that they catch, and keep only the text.
        if not isinstance(error, RecursionError) and "maximum recursion depth" not in f"{error} {error.__cause__}":
            raise
        if counter.outermost is None:
            raise limits.too_deep("The config") from None
        raise ConfigError(
            f"{dotted_key(counter.outermost)} cannot be resolved: its ${{...}} loops back to itself, or is one of too "
            "long a chain. Give one of the keys a plain value."
        ) from None


class _LimitExceeded(BaseException):
    """Not an `Exception`: OmegaConf would wrap that, and `oc.select` would take it for a missing key and go on."""


class _InterpolationCounter:
    """Counts interpolations and the size of their results. OmegaConf caches none, so 40 lines can ask for 2**40."""

    def __init__(self) -> None:
        self.outermost: Node | None = None
        """The node that is being read, or was read last, as opposed to those that it refers to."""
        self._depth = 0
        self._count = 0
        self._size = limits.SizeCounter("the config")

    def evaluate(self, node: Node, evaluate: Callable[[], Any]) -> Any:
        if self._depth == 0:
            self.outermost = node
        self._count += 1
        if self._count > limits.INTERPOLATIONS:
            raise self._exceeded(
                f"the config expands past the limit of {limits.INTERPOLATIONS:,} interpolations. "
                "Look for keys that each repeat another's ${...} several times."
            )
        self._depth += 1
        try:
            result = evaluate()
        finally:
            self._depth -= 1
        try:
            self._size.add_tree(_measurable(result))
        except ConfigError as error:
            raise self._exceeded(str(error)) from None
        return result

    def _exceeded(self, reason: str) -> _LimitExceeded:
        assert self.outermost is not None
        return _LimitExceeded(f"{dotted_key(self.outermost)} cannot be resolved: {reason}")


def _measurable(result: Any) -> Any:
    if OmegaConf.is_config(result):
        return OmegaConf.to_container(result)
    return str(result) if isinstance(result, Node) else result


def import_resolvers(cfg: DictConfig, plain: Any) -> None:
    """Import the user's modules that `cfg` names, until every resolver that it calls has been registered.

    `plain` is `cfg` as unresolved dicts. Most configs call no resolver of the user's, and then nothing is imported.
    """
    texts = {key: value for key, value in walk(plain) if isinstance(value, str)}
    called = {name for text in texts.values() for name in _RESOLVER_CALL.findall(text)}
    for key, name in texts.items():
        if not key.endswith(_IMPORTED_KEYS) or name.startswith(_LIBRARIES):
            continue
        if all(map(OmegaConf.has_resolver, called)):
            return
        # A wrong name is reported if and when its node is built.
        with contextlib.suppress(ConfigError):
            if "${" in name:
                with resolving():
                    name = OmegaConf.select(cfg, key)
            with gc_paused():
                locate(name, key)


def _run_name(*, _root_: DictConfig) -> str:
    choices = _root_.hydra.runtime.choices
    return str(choices.get("experiment") or choices.get("model") or "default")


# Registered on import, so that a process that unpickles the config loader has it too.
OmegaConf.register_new_resolver("run_name", _run_name, replace=True)


def literal(text: str) -> str:
    """`text` as a config value in which nothing is interpolated."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def escaped(values: Any) -> Any:
    """Resolved `values` with each string made `literal`, so that none is interpolated a second time."""
    return map_leaves(lambda leaf: literal(leaf) if isinstance(leaf, str) else leaf, values)
