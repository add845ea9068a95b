"""The training loop and its parts. Users reach them through `xltrain.Engine`."""

from xltrain.engine._result import Result

__all__ = ["Result"]
