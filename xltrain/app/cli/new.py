"""`xltrain new NAME`: writes a small project that trains at once, from the files in `app/_template/`."""

from __future__ import annotations

import os
import re
import shlex
from pathlib import Path

from xltrain.app.process import program_name
from xltrain.errors import ConfigError

_TEMPLATE = Path(__file__).parents[1] / "_template"
_USAGE = "Usage: xltrain new NAME. It writes a small project into the folder NAME."
# Stored without the dot, since build tools would obey it.
_RENAMED = {"gitignore": ".gitignore"}
# A folder that has these already keeps its own.
_OPTIONAL = ("README.md", ".gitignore")


def new_project(args: list[str]) -> int:
    if args in (["-h"], ["--help"]):
        print(_USAGE)
        return 0
    if len(args) != 1 or not args[0].strip() or args[0].startswith("-"):
        raise ConfigError(f"new takes one name, but got {shlex.join(args) or 'none'}. {_USAGE}")
    folder = Path(args[0]).expanduser()
    name = experiment_name(os.path.basename(os.path.abspath(folder)))
    files = {folder / path: text for path, text in _template_files(name).items()}
    files = {path: text for path, text in files.items() if not (path.name in _OPTIONAL and os.path.lexists(path))}
    taken = [path for path in files if os.path.lexists(path)]
    if taken:
        raise ConfigError(f"{taken[0]} exists, and new overwrites nothing. Choose another name.")
    try:
        for path, text in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"{error.filename} cannot be written: {error.strerror}. Choose another name.") from None
    print("\n".join(f"Wrote {path}" for path in files))
    if folder / "README.md" in files:
        print("README.md leads on from training: sweep, compare, load and export.")
    print(f"To train it:\n  cd {shlex.quote(str(folder))}\n  {program_name()} experiment={name}")
    return 0


def experiment_name(folder_name: str) -> str:
    """The folder's name as a word that neither a shell nor Hydra reads as something else."""
    name = re.sub(r"[^A-Za-z0-9_-]+", "_", folder_name).strip("_-") or "main"
    if name[0].isdigit() or name.lower() in ("true", "false", "null", "inf", "nan"):
        return f"my_{name}"
    return name


def _template_files(name: str) -> dict[Path, str]:
    """The text of each file by its path in the project, with the experiment's `name` filled in."""
    files = {}
    for source in sorted(_TEMPLATE.rglob("*")):
        if source.is_file() and source.suffix != ".pyc":
            target = source.with_name(_RENAMED.get(source.name, source.name).replace("NAME", name))
            files[target.relative_to(_TEMPLATE)] = source.read_text(encoding="utf-8").replace("{NAME}", name)
    return files
