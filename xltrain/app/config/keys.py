"""Dotted keys such as `optim.lr`: lists a config's, records where each was set, and corrects a mistyped one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf, open_dict

from xltrain._utils.bundled import bundled_root
from xltrain._utils.console import nearest
from xltrain._utils.tree import branches

# Listed by name because, in a clone, the user's own experiments may be in the same folder.
BUNDLED_EXPERIMENTS = ("contrastive", "lm", "mnist", "mnist_gan", "mnist_iter", "sft", "speech_dynamic")
# From what other trainers call a key or an option to what xltrain calls it.
SYNONYMS = {
    "accelerator": "accel",
    "cuda": "gpu",
    "data": "dataset",
    "dev": "val",
    "eval": "test",
    "learning_rate": "lr",
    "optimizer": "optim",
    "scheduler": "schedule",
    "train": "fit",
    "trainer": "engine",
    "validation": "val",
}

_COMMAND_LINE = "the command line"
# A project's own files of these names hold its defaults, which need not suit each of its experiments.
_DEFAULT_FILES = ("config", "loader/default", "loader/prebatched", "optim/adamw")


def unresolved_values(cfg: DictConfig) -> dict[str, Any]:
    """A composed config as plain dicts, with its interpolations kept and without the `hydra` node."""
    values: Any = OmegaConf.to_container(cfg)
    values.pop("hydra", None)
    return values


def flatten(values: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """`{"optim": {"lr": 0.1}}` becomes `{"optim.lr": 0.1}`. Lists stay whole."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def walk(node: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every dict, list and value under `node` with its dotted key, parents before their children."""
    for key, child in (branches(node) or {}).items():
        yield f"{prefix}{key}", child
        yield from walk(child, f"{prefix}{key}.")


def did_you_mean(name: str, names: Iterable[str], prefix: str = "") -> str:
    """The remedy for a mistyped `name`: the nearest of `names`, if one is near, and the choices."""
    names = list(names)
    match = nearest(name, names, synonyms=SYNONYMS)
    public = [each for each in names if not each.startswith("_")]
    if not public:
        return "There is none to choose from."
    choices = f"Choose from: {', '.join(public)}."
    if match is None:
        return choices
    if len(public) > 10:
        return f"Did you mean {prefix}{match}?"
    return f"Did you mean {prefix}{match}? {choices}"


@dataclass(frozen=True)
class Origins:
    """Which keys the user has set, and where. All other keys are bundled defaults, or come from a saved run."""

    by_key: dict[str, str] = field(default_factory=dict)
    """The command line, or the name of the file that sets the key. The choice of an option is under its group."""

    @classmethod
    def load_from(cls, hydra: DictConfig) -> Origins:
        return cls(dict(hydra.runtime.get("origins") or {}))

    def save_in(self, hydra: DictConfig) -> None:
        """Store them in the `hydra` node, which a launcher sends along with the config."""
        with open_dict(hydra.runtime):
            hydra.runtime.origins = self.by_key

    def add_file(self, name: str, folder: str, values: Mapping[str, Any]) -> None:
        """Record a file's keys. Call it in the order in which the files are merged."""
        group, _, option = name.partition("/")
        keys = flatten(values)
        if is_bundled_folder(folder) and (group != "experiment" or option in BUNDLED_EXPERIMENTS):
            for key in keys:
                self.by_key.pop(key, None)
        else:
            self.by_key.update(dict.fromkeys(keys, name))

    def add_overrides(self, overrides: Iterable[Override]) -> None:
        for each in overrides:
            if not (each.is_delete() or each.is_sweep_override() or each.is_hydra_override()):
                self.by_key.update(dict.fromkeys(flatten({each.key_or_group: each.value()}), _COMMAND_LINE))

    def with_typed(self, key: str) -> Origins:
        return Origins({**self.by_key, key: _COMMAND_LINE})

    def under(self, node: str) -> list[str]:
        """The keys at or below the dotted key `node` that the user has set for this run in particular."""
        keys = [key for key, origin in self.by_key.items() if origin not in _DEFAULT_FILES]
        return [key for key in keys if f"{key}.".startswith(f"{node}.")]

    def is_typed(self, key: str) -> bool:
        """Whether the user typed the key on the command line, as opposed to setting it in a file."""
        return self.by_key.get(key) == _COMMAND_LINE

    def where(self, key: str) -> str:
        """The words that follow the key in a message to name its file, if it is from one."""
        return "" if self.is_typed(key) else f", in {self.by_key[key]},"


def is_bundled_folder(folder: str) -> bool:
    """Whether an entry of Hydra's search path is xltrain's own `conf/`."""
    return folder.endswith(str(bundled_root() / "conf"))
