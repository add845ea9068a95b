"""Where the bundled configs and experiments are."""

from pathlib import Path


def bundled_root() -> Path:
    """The folder that holds `conf/` and `experiments/`: inside the package once built, beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    built = package / "_bundled"
    return built if built.is_dir() else package.parent
