"""The entry point. Each command imports what it needs, so that the help and `new` answer at once."""

from __future__ import annotations

import io
import sys
from collections.abc import Sequence

from xltrain import __version__
from xltrain.app.process import exit_status, gc_paused, holding_secrets


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return the exit status.

    Args:
        argv: The arguments, without the program's name. By default, this process's own.
    """
    if argv is None:
        argv = sys.argv[1:]
    args = list(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A letter that the locale lacks must not end a run.
    with holding_secrets():
        return exit_status(lambda: _dispatch(args))


def _dispatch(args: list[str]) -> int:
    if args[:1] == ["new"]:
        from xltrain.app.cli import _new

        return _new.main(args[1:])
    if args[:1] == ["compare"]:
        from xltrain.app.cli import _compare

        return _compare.main(args[1:])
    if args in ([], ["help"]) or "-h" in args or "--help" in args:
        from xltrain.app.cli import _help

        print(_help.text())
        return 0
    if "--version" in args:
        print(f"xltrain {__version__}")
        return 0

    with gc_paused():
        from xltrain.app.cli import _command
    return _command.main(args)
