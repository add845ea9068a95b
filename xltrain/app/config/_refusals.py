"""Turns Hydra's and OmegaConf's errors into `ConfigError`s, and keeps interpolation within the limits."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Any

from hydra.errors import HydraException, MissingConfigException
from omegaconf import Container, Node, OmegaConf, base, grammar_parser
from omegaconf.errors import (
    InterpolationResolutionError,
    MissingMandatoryValue,
    OmegaConfBaseException,
    UnsupportedInterpolationType,
)

from xltrain.app.config import _limits
from xltrain.app.config._remedy import remedy
from xltrain.app.process import SECRET_PREFIX
from xltrain.errors import ConfigError

_PLUGINS = {
    "hydra/sweeper/optuna": "hydra-optuna-sweeper 'sqlalchemy<2'",
    "hydra/launcher/submitit_local": "hydra-submitit-launcher",
    "hydra/launcher/submitit_slurm": "hydra-submitit-launcher",
}
_TOO_MANY = (
    f"the config expands past the limit of {_limits.INTERPOLATIONS:,} interpolations. "
    "Look for keys that each repeat another's ${...} several times."
)
_RESOLVE = Container.resolve_parse_tree


@contextlib.contextmanager
def composing() -> Iterator[None]:
    """For Hydra's work on files and overrides."""
    try:
        with _bounded():
            yield
    except ConfigError:
        raise
    except MissingConfigException as error:
        raise ConfigError(_missing_option(error)) from None
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        reasons = (str(each).partition("\n    full_key")[0].strip() for each in (error, error.__cause__) if each)
        raise ConfigError("\n".join(filter(None, reasons)).replace("\\'", "'")) from None


@contextlib.contextmanager
def resolving() -> Iterator[None]:
    """For reading the values of a composed config."""
    try:
        with _bounded():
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


def _missing_option(error: MissingConfigException) -> str:
    group, _, option = str(error.missing_cfg_file).rpartition("/")
    packages = _PLUGINS.get(f"{group}/{option}")
    if packages:
        return f"{group}={option} needs a Hydra plugin. Run: pip install {packages}"
    if error.options is None:
        return str(error).partition("\nConfig search path")[0].strip()
    choice = f"{group}={option}"
    chooser = re.match(r"In '(?!hydra/)(\w+/.*?)'", str(error))
    if chooser:
        choice += f", chosen in {chooser[1]},"
    return f"{choice} is not an option. {remedy(option, error.options, f'{group}=')}"


class _Interpolations:
    """Counts what OmegaConf resolves. It remembers no result, so a few lines can ask for 2**40 of them."""

    def __init__(self) -> None:
        self.refusal: ConfigError | None = None
        self.asked_for: Node | None = None
        """The latest node that was read, as opposed to those that it refers to."""
        self._level = 0
        self._count = 0
        self._size = _limits.Size("the config")

    def resolve(self, parent: Container, parse_tree: Any, node: Node, **options: Any) -> Any:
        if self._level == 0:
            self.asked_for = node
        self._count += 1
        if self.refusal or self._count > _limits.INTERPOLATIONS:
            self._refuse(_TOO_MANY)
        self._level += 1
        try:
            result = _RESOLVE(parent, parse_tree, node, **options)
        finally:
            self._level -= 1
        try:
            self._size.add_tree(_plain(result))
        except ConfigError as error:
            self._refuse(str(error))
        return result

    @property
    def key(self) -> str:
        assert self.asked_for is not None
        return self.asked_for._get_full_key(None)

    def _refuse(self, reason: str) -> None:
        self.refusal = self.refusal or ConfigError(f"{self.key} cannot be resolved: {reason}")
        raise InterpolationResolutionError(reason)


def _plain(result: Any) -> Any:
    if OmegaConf.is_config(result):
        return OmegaConf.to_container(result)
    if isinstance(result, Node):
        return result._value()
    return result


@contextlib.contextmanager
def _bounded() -> Iterator[None]:
    """OmegaConf has no limit of its own, and no hook: every `${...}` passes through the method replaced here."""
    counter = _Interpolations()
    before = Container.resolve_parse_tree, base.parse
    Container.resolve_parse_tree = lambda *args, **options: counter.resolve(*args, **options)  # type: ignore[method-assign]
    # Parsing the same text again and again is most of the time that a blow-up takes to reach the limit.
    base.parse = functools.cache(grammar_parser.parse)
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:
        if counter.refusal:
            raise counter.refusal from None
        # OmegaConf and Hydra wrap what they catch, and keep only its text.
        if not isinstance(error, RecursionError) and "maximum recursion depth" not in f"{error} {error.__cause__}":
            raise
        raise ConfigError(_endless(counter)) from None
    finally:
        Container.resolve_parse_tree, base.parse = before  # type: ignore[method-assign]
    # `oc.select` takes a failure for an absent key, and goes on with its default.
    if counter.refusal:
        raise counter.refusal


def _endless(counter: _Interpolations) -> str:
    if counter.asked_for is None:
        return f"The config nests deeper than the limit of {_limits.LEVELS} levels. Flatten it."
    return (
        f"{counter.key} cannot be resolved: its ${{...}} loops back to itself, or is one of too long a chain. "
        "Give one of the keys a plain value."
    )
