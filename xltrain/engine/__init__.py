"""The training loop and its parts. Users reach them through `xltrain.Engine`."""

from xltrain.run_folder import Result

__all__ = ["Result"]
