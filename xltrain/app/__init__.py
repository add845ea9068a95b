"""The command line. Nothing that it needs for help or for a config error imports torch."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from xltrain import __version__
from xltrain.app._outcome import exit_status

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line on `argv`, by default this process's arguments, and return the exit status."""
    args = list(sys.argv[1:] if argv is None else argv)
    return exit_status(lambda: _dispatch(args))


def _dispatch(args: list[str]) -> int:
    if args[:1] == ["new"]:
        from xltrain.app import _new

        return _new.main(args[1:])
    if args in ([], ["help"]) or "-h" in args or "--help" in args:
        from xltrain.app import _help

        print(_help.text())
        return 0
    if "--version" in args:
        print(f"xltrain {__version__}")
        return 0

    from xltrain.app._startup import importing

    with importing():
        from xltrain.app import _command
    return _command.main(args)
