"""Describes what programs and commands can name: classes, functions, their arguments, and the config's keys."""

import dataclasses
import importlib
import inspect
from pathlib import Path

import yaml

import xltrain as xt

PACKAGES = ("accel", "app", "callbacks", "checkpoint", "data", "schedules", "trackers")
MODULES = ("xltrain", *(f"xltrain.{name}" for name in PACKAGES))
MADE_BY_XLTRAIN = (xt.Run, xt.data.Stream, xt.accel.Accelerator)
"""Users get objects of these classes, and don't call their constructors."""


def parameters(function):
    """For each parameter its kind, and its default if it has one."""
    described = {}
    for name, parameter in inspect.signature(function).parameters.items():
        described[name] = [parameter.kind.name]
        if parameter.default is not parameter.empty:
            described[name].append("a function" if inspect.isfunction(parameter.default) else repr(parameter.default))
    return described


def members(kind):
    names = {name for base in kind.__mro__ if base.__module__.startswith("xltrain") for name in vars(base)}
    if dataclasses.is_dataclass(kind):
        names |= {field.name for field in dataclasses.fields(kind)}
    return sorted(name for name in names if not name.startswith("_"))


def describe(value):
    if inspect.isfunction(value):
        return parameters(value)
    if inspect.isclass(value) and value not in MADE_BY_XLTRAIN and inspect.isfunction(value.__init__):
        return parameters(value.__init__)
    return {}


def python_names():
    """The parameters of each public name, by its dotted path."""
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            found[f"{module.__name__}.{name}"] = describe(value)
            if inspect.isclass(value):
                for member in members(value):
                    found[f"{module.__name__}.{name}.{member}"] = describe(getattr(value, member, None))
    return found


def keys(values, prefix=""):
    if isinstance(values, dict):
        for key, value in values.items():
            yield f"{prefix}{key}"
            yield from keys(value, f"{prefix}{key}.")


def config_keys():
    """The keys of each bundled config file. An experiment only sets keys that other files declare."""
    conf = Path(xt.__file__).parents[1] / "conf"
    found = {}
    for file in sorted(conf.rglob("*.yaml")):
        values = yaml.safe_load(file.read_bytes())
        found[file.relative_to(conf).as_posix()] = [] if file.parent.name == "experiment" else list(keys(values))
    return found
