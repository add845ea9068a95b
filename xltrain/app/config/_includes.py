"""Keeps the files that defaults lists include within the limits. Hydra would follow a loop until the stack ends."""

from __future__ import annotations

from collections import Counter
from pathlib import Path

from hydra._internal.config_repository import CachingConfigRepository, IConfigRepository
from hydra.plugins.config_source import ConfigResult

from xltrain.app.config import _limits, _yaml, _yaml_text
from xltrain.errors import ConfigError

# One composition asks for each included file up to five times.
_MOST_LOADS = 6 * _limits.FILES
# A loop fills Python's stack after some 450 includes, each of which asks twice.
_LOADS_IN_A_LOOP = 10


class CountingRepository(CachingConfigRepository):
    """The files of one composition."""

    def __init__(self, delegate: IConfigRepository) -> None:
        super().__init__(delegate)
        self._loads: Counter[str] = Counter()
        self._total = 0

    def load_config(self, config_path: str) -> ConfigResult | None:
        self._loads[config_path] += 1
        self._total += 1
        if self._total > _MOST_LOADS:
            raise self.too_many()
        if self._loads[config_path] == 1:
            self._check_on_hydras_search_path(config_path)
        return super().load_config(config_path)

    def _check_on_hydras_search_path(self, config_path: str) -> None:
        """Hydra itself reads a folder that `hydra.searchpath` adds, and would do so without limits."""
        sources = self.get_sources()
        if all(source.scheme() != "file" for source in sources):
            return
        first = next((source for source in sources if source.is_config(config_path)), None)
        if first is not None and first.scheme() == "file":
            file = Path(first.path, config_path.removesuffix(".yaml") + ".yaml")
            _yaml.parse(_yaml_text.read(file), str(file))

    def too_many(self) -> ConfigError:
        [(commonest, _)] = self._loads.most_common(1)
        return ConfigError(
            f"The defaults lists include more than the limit of {_limits.FILES:,} files, counting repeats, "
            f"and {commonest} most often. Include fewer."
        )

    def endless(self) -> ConfigError:
        """What to say once Python's stack is full."""
        looping = [path for path, loads in self._loads.items() if loads >= _LOADS_IN_A_LOOP]
        if not looping:
            return ConfigError("The defaults lists nest too deeply: each file includes yet another. Flatten them.")
        return ConfigError(
            f"{looping[0]} includes itself, so its defaults list never ends: {' -> '.join([*looping, looping[0]])}. "
            "Take one of these out of the defaults."
        )
