"""A run folder: the names of its files, its lock, its summary, its record of metrics and its remote copy.

For xltrain's own use. It needs no torch, so that the command line can look at a folder quickly.
"""

from xltrain.run_folder._lock import adopt, held, lock, make_unused, occupy
from xltrain.run_folder._metrics import MetricsFile
from xltrain.run_folder._mirror import Mirror
from xltrain.run_folder._names import SWEEP_JOBS, SWEEP_TABLE, CheckpointFolder, RunFolder
from xltrain.run_folder._remote import NAMES, Remote, split_checkpoint_url
from xltrain.run_folder._spellings import MANIFEST, is_checkpoint_folder, on_disk
from xltrain.run_folder._summary import Result, read_summary, update_summary, write_summary
from xltrain.run_folder._sweeps import likeliest_run
from xltrain.run_folder._uploader import Uploader, upload_records
from xltrain.run_folder._writing import (
    GrowingFile,
    disk_warning,
    read_json,
    replacing,
    sync_folder,
    to_json,
    write_json,
)

__all__ = [
    "MANIFEST",
    "NAMES",
    "SWEEP_JOBS",
    "SWEEP_TABLE",
    "CheckpointFolder",
    "GrowingFile",
    "MetricsFile",
    "Mirror",
    "Remote",
    "Result",
    "RunFolder",
    "Uploader",
    "adopt",
    "disk_warning",
    "held",
    "is_checkpoint_folder",
    "likeliest_run",
    "lock",
    "make_unused",
    "occupy",
    "on_disk",
    "read_json",
    "read_summary",
    "replacing",
    "split_checkpoint_url",
    "sync_folder",
    "to_json",
    "update_summary",
    "upload_records",
    "write_json",
    "write_summary",
]
