"""The bundled experiments' datasets and models, whose source is the top-level `experiments/` folder."""

from xltrain._utils.bundled import bundled_root

__path__ = [str(bundled_root() / "experiments")]
