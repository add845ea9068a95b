"""A run folder: the names of its files, its lock, its summary and its record of metrics.

For xltrain's own use. It needs no torch, so that the command line can look at a folder quickly.
"""

from xltrain.run_folder._lock import adopt, held, lock, make_unused, occupy
from xltrain.run_folder._metrics import MetricsFile
from xltrain.run_folder._names import CheckpointFolder, RunFolder
from xltrain.run_folder._summary import Result, read_summary, update_summary, write_summary
from xltrain.run_folder._writing import GrowingFile, disk_warning, read_json, replacing, to_json, write_json

__all__ = [
    "CheckpointFolder",
    "GrowingFile",
    "MetricsFile",
    "Result",
    "RunFolder",
    "adopt",
    "disk_warning",
    "held",
    "lock",
    "make_unused",
    "occupy",
    "read_json",
    "read_summary",
    "replacing",
    "to_json",
    "update_summary",
    "write_json",
    "write_summary",
]
