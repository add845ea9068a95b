"""The entry point, and the short help.

Each command imports only what it needs, so that the help and `new` answer at once. The help lists the config folders
itself, since importing Hydra would take most of its time.
"""

from __future__ import annotations

import io
import sys
from collections.abc import Sequence
from pathlib import Path

from xltrain import __version__
from xltrain._utils.redaction import holding_secrets
from xltrain.app.config.yaml_files import GROUPS, SUFFIXES, config_folders, leading_comments, read_yaml_text
from xltrain.app.process import exit_status, gc_paused, program_name
from xltrain.errors import ConfigError

_HELP = """\
xltrain {version}: train PyTorch models on any loader, on TPU/XLA, GPU and CPU.

Usage: {program} experiment=NAME [GROUP=OPTION ...] [KEY=VALUE ...]

Experiments:
{experiments}

Groups:
{groups}

Examples of arguments:
{examples}

Configs in ./conf and modules in this folder are found with no flag. Hydra's own flags: --hydra-help."""
_EXAMPLES = {
    "experiment=mnist_iter optim.lr=3e-3": "train, then test the best weights",
    "experiment=mnist_iter --cfg job": "show every key",
    "experiment=mnist_iter mode=check": "examine the data",
    "experiment=mnist mode=find_lr": "suggest a learning rate (or mode=find_batch_size)",
    "-m experiment=mnist optim=adam,sgd": "sweep",
    "resume=RUN_FOLDER engine.max_epochs=20": "carry on",
    "resume=RUN_FOLDER mode=test": "test again (or mode=validate, predict, export)",
    "compare outputs": "a table of runs and sweeps",
    "doctor": "check that this machine's devices train rightly",
    "new NAME": "start a project of your own",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return the exit status.

    Args:
        argv: The arguments, without the program's name. By default, this process's own.
    """
    if argv is None:
        argv = sys.argv[1:]
    args = list(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # An unencodable character must not end a run.
    with holding_secrets():
        return exit_status(lambda: _dispatch(args))


def _dispatch(args: list[str]) -> int:
    if args[:1] == ["new"]:
        from xltrain.app.cli.new import new_project

        return new_project(args[1:])
    if args[:1] == ["compare"]:
        from xltrain.app.cli.compare import compare

        return compare(args[1:])
    if args[:1] == ["doctor"]:
        with gc_paused():
            from xltrain.app.cli.doctor import doctor
        return doctor(args[1:])
    if args in ([], ["help"]) or "-h" in args or "--help" in args:
        print(_help_text())
        return 0
    if "--version" in args:
        print(f"xltrain {__version__}")
        return 0

    with gc_paused():
        from xltrain.app.cli.command import run_command
    return run_command(args)


def _help_text() -> str:
    folders = config_folders(Path.cwd())
    experiments = {name: _first_comment(file) for name, file in _group_options(folders, "experiment").items()}
    return _HELP.format(
        version=__version__,
        program=program_name(),
        experiments=_columns(experiments),
        groups=_columns({group: ", ".join(_group_options(folders, group)) for group in GROUPS}),
        examples=_columns(_EXAMPLES),
    )


def _group_options(folders: list[Path], group: str) -> dict[str, Path]:
    """The files of a config group, by option name. The first folder that has a name wins."""
    found: dict[str, Path] = {}
    for folder in folders:
        for file in sorted((folder / group).rglob("*"), key=lambda path: path.with_suffix("")):
            name = file.relative_to(folder / group).with_suffix("")
            if file.suffix.lower() in SUFFIXES and file.is_file() and not any(part[0] == "." for part in name.parts):
                found.setdefault(name.as_posix(), file)
    return found


def _first_comment(file: Path) -> str:
    """An experiment's description: the first comment in its file that is no `@package` header."""
    try:
        comments = [each.lstrip("# ") for each in leading_comments(read_yaml_text(file))]
    except ConfigError:
        return "(cannot be read)"
    return next((each for each in comments if each and not each.startswith("@")), "")


def _columns(rows: dict[str, str]) -> str:
    width = max(map(len, rows), default=0)
    return "\n".join(f"  {left:<{width}}  {right}".rstrip() for left, right in rows.items())
