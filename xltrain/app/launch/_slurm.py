"""Asks Slurm about the job that this process is part of, and has it requeued."""

from __future__ import annotations

import os
import re
import subprocess

from xltrain.app.process import print_error


def job() -> dict[str, str]:
    """The fields of `scontrol show job`. Empty outside Slurm, or if it does not answer."""
    if "SLURM_JOB_ID" not in os.environ:
        return {}
    try:
        shown = scontrol("show", "job", "--oneliner", _job_id())
    except OSError:
        return {}
    # Texts of the user's, such as the command, come after these fields and may look like any of them.
    return dict(reversed(re.findall(r"(\w+)=(\S*)", shown.partition(" UserId=")[2])))


def requeue() -> bool:
    """Send the job back to the queue, which ends its processes. Returns whether Slurm agreed."""
    try:
        scontrol("requeue", _job_id())
    except OSError as error:
        print_error(f"Warning: Slurm did not requeue job {_job_id()}: {error}. Submit it again, with sbatch --requeue.")
        return False
    return True


def scontrol(*arguments: str) -> str:
    """Its output. Any failure is an `OSError`."""
    try:
        done = subprocess.run(["scontrol", *arguments], capture_output=True, text=True, errors="replace", timeout=60)
    except subprocess.TimeoutExpired:
        raise OSError("scontrol gave no answer") from None
    if done.returncode > 0:
        raise OSError(done.stderr.strip())
    return done.stdout


def _job_id() -> str:
    """An array's own number is also that of one of its jobs, and by itself would mean all of them."""
    if "SLURM_ARRAY_TASK_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ["SLURM_JOB_ID"]
