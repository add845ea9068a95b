"""`metrics.jsonl`: a line for each log, with the step, the epoch and the metrics."""

from __future__ import annotations

import contextlib
import json
from pathlib import Path

from xltrain.run_folder._writing import GrowingFile, to_json


def _is_up_to(step: int, line: bytes) -> bool:
    try:
        return bool(json.loads(line)["step"] <= step)
    except (ValueError, KeyError, TypeError):  # It is blank, or a kill cut it short.
        return False


def last_step_with(path: Path, prefix: str) -> int | None:
    """The last step at which a metric under `prefix` was logged, if any was."""
    with contextlib.suppress(OSError):
        for line in reversed(path.read_bytes().splitlines()):
            with contextlib.suppress(ValueError, KeyError, TypeError):
                logged = json.loads(line)
                if any(str(name).startswith(prefix) for name in logged):
                    return int(logged["step"])
    return None


class MetricsFile:
    """Its methods raise `OSError` on a full disk, and work again once there is room."""

    OWN_KEYS = ("step", "epoch")

    def __init__(self, path: Path) -> None:
        self._file = GrowingFile(path)

    def write(self, step: int, epoch: int, metrics: dict[str, float]) -> None:
        self._file.write((to_json({"step": step, "epoch": epoch, **metrics}) + "\n").encode())

    def rewind(self, step: int) -> None:
        """Forget what was logged after `step`, which is about to be trained again."""
        if not self._file.path.exists():
            return
        with open(self._file.path, "r+b") as file:
            content = file.read()
            kept = len(content)
            # From the end, so that a long run resumes as quickly as a short one.
            while kept:
                start = content.rfind(b"\n", 0, kept - 1) + 1
                if _is_up_to(step, content[start:kept]):
                    break
                kept = start
            file.truncate(kept)
            if kept and content[kept - 1 : kept] != b"\n":
                file.seek(kept)
                file.write(b"\n")

    def close(self) -> None:
        self._file.close()
