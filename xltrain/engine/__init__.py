"""The training loop and its parts. Users reach them through `xltrain.Engine`."""

from xltrain.storage.records import Result

__all__ = ["Result"]
