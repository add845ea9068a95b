"""For `xt.load`: finds the project folder with a run's code, and imports from it.

The calling process may have started anywhere, and may have imported other modules under the same names.
"""

from __future__ import annotations

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from xltrain.app.config.imports import has_module, modules_of_model, source_digest, source_of
from xltrain.app.config.run_record import RunRecord
from xltrain.errors import ConfigError, XltrainWarning
from xltrain.storage.run_folder import RunFolder

_RESERVED_MODULES = {"__main__", "xltrain", *sys.stdlib_module_names}


def find_project(record: RunRecord, folder: Path | None) -> Path:
    """The folder with the run's code. A project that was copied or moved along with the run wins over the original."""
    trainings = [start for start in record.starts if "folder" in start and start.get("mode", "fit") == "fit"]
    start: dict[str, Any] = next(reversed(trainings), {})
    original = Path(str(start.get("folder", Path.cwd())))
    likely, others = [original], [Path.cwd()]
    if folder is not None:
        likely = [*_at_same_relative_path(start, folder), original]
        others = [*folder.parents, Path.cwd()]
    names = modules_of_model(record.unresolved())
    with_code = [candidate for candidate in (*likely, *others) if any(has_module(candidate, name) for name in names)]
    if with_code:
        trained = start.get("code") if start.get("mode") == "fit" else None
        return _choose_by_digest(with_code[0], original, names, trained)
    with_configs = [candidate for candidate in likely if (candidate / "conf").is_dir()]
    return next(candidate for candidate in (*with_configs, original, Path.cwd()) if candidate.is_dir())


@contextlib.contextmanager
def inside_project(project: Path) -> Iterator[None]:
    """Make imports and relative paths mean what they did in training, until the block ends.

    A module whose name this process has given to other code is refused. Both cannot be loaded at once: an import inside
    a method would later get whichever one holds the name.
    """
    finder, previous_cwd = _NameConflictFinder(project), os.getcwd()
    hidden = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in finder.conflicts}
    sys.meta_path.insert(0, finder)
    sys.path.insert(0, str(project))
    try:
        os.chdir(project)
        yield
    finally:
        sys.modules.update(hidden)
        sys.meta_path.remove(finder)
        sys.path.remove(str(project))
        os.chdir(previous_cwd)


def _at_same_relative_path(start: dict[str, Any], folder: Path) -> list[Path]:
    """Where the project is now, if it has moved along with the run's `folder`."""
    project, run = start.get("folder"), start.get("run_dir")
    if run is None:  # For a run of the first release, only Hydra's files record its folder.
        try:
            runtime = yaml.safe_load((RunFolder(folder).hydra / "hydra.yaml").read_bytes())["hydra"]["runtime"]
            project, run = runtime["cwd"], runtime["output_dir"]
        except (OSError, yaml.YAMLError, LookupError, TypeError):
            return []
    relative = os.path.relpath(str(project), str(run))
    return [Path(os.path.normpath(each / relative)) for each in (folder, folder.resolve())]


def _differing_files(one: Path, other: Path) -> tuple[Path, Path] | None:
    """The first pair of files in which two modules or packages differ, or None."""
    if one.resolve() == other.resolve():
        return None
    pairs = [(one, other)]
    if one.is_dir() and other.is_dir():
        names = sorted({file.relative_to(root) for root in (one, other) for file in root.rglob("*.py")})
        pairs = [(one / name, other / name) for name in names]
    for first, second in pairs:
        if not (first.is_file() and second.is_file() and first.read_bytes() == second.read_bytes()):
            return first, second
    return None


def _choose_by_digest(beside: Path, original: Path, names: list[str], trained: str | None) -> Path:
    """Choose between the project `beside` the run and the `original`, by the digest of the code that was `trained`.

    A run that was copied into another project looks just like a project that was copied with its run.
    """
    shared = [name for name in names if has_module(beside, name) and has_module(original, name)]
    differences = (_differing_files(source_of(beside, name), source_of(original, name)) for name in shared)
    files = next(filter(None, differences), None)
    if files is None:
        return beside
    conflict = f"{files[0]}, beside the run, differs from {files[1]}, where it was trained"
    if trained is None:  # Earlier releases recorded no digest.
        text = f"{conflict}. The task is built with the first; for the other, build it yourself and pass task=..."
        warnings.warn(text, XltrainWarning, 1)
        return beside
    for candidate in (beside, original):
        if source_digest(candidate, names) == trained:
            return candidate
    raise ConfigError(f"{conflict}, and neither is as it was then. Build the task yourself, and pass task=...")


class _NameConflictFinder:
    """A `sys.meta_path` finder that refuses the project's modules whose names this process has given to other code.

    Only a finder can refuse just those that the task imports, and before they run. A look at `sys.modules` afterwards
    is too late for a module that registers something, and a None there raises `ImportError`, which code often catches.
    """

    def __init__(self, project: Path) -> None:
        self.conflicts: dict[str, tuple[Path, Path]] = {}
        own = {entry.name.removesuffix(".py") for entry in project.iterdir()} - _RESERVED_MODULES
        for name, module in list(sys.modules.items()):
            top = name.partition(".")[0]
            if top not in own or top in self.conflicts or not getattr(module, "__file__", None):
                continue
            imported, source = Path(str(module.__file__)), source_of(project, name)
            # A folder that is no package, such as a run's `wandb/`, does not shadow an installed library.
            is_installed = not {"site-packages", "dist-packages"}.isdisjoint(imported.parts)
            if not source.exists() or (is_installed and not has_module(project, top)):
                continue
            if source.is_dir() and not any(source.rglob("*.py")):
                continue
            if imported.name == "__init__.py":
                imported = imported.parent
            files = _differing_files(source, imported)
            if files is not None:
                self.conflicts[top] = files

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name in self.conflicts:
            wanted, imported = self.conflicts[name]
            raise ConfigError(
                f"The run's task needs {wanted}, but this process has imported {name} from elsewhere, and {imported} "
                "differs. A name stands for one module at a time. Load the run in a new process, or build the task "
                "yourself and pass task=..."
            )
