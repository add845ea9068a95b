"""The program that a local rank or a sweep's job runs: `python -m xltrain.app.launch.child FILE`.

FILE holds the pickled `ChildArguments`. The parent, which wrote it, runs the same release of xltrain.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import pickle
import shutil
import signal
import sys
import threading
import time
from pathlib import Path

from xltrain.app.process import add_to_import_path, exit_status, gc_paused, print_error


def main(file: Path) -> int:
    with gc_paused():
        from hydra.core.utils import configure_log
        from omegaconf import OmegaConf

        from xltrain._utils import redaction
        from xltrain.app.config.interpolation import escaped
        from xltrain.app.launch.rendezvous import env_rank
        from xltrain.app.launch.start import ChildArguments, start_job
        from xltrain.storage.run_folder import inherit_lock, lock

    given: ChildArguments = pickle.loads(file.read_bytes())
    job = given.job
    redaction.register_secrets(given.secrets)
    scratch = file.parent
    threading.Thread(
        target=_exit_with_parent, args=(given.parent_pid, scratch), name="xltrain-parent", daemon=True
    ).start()
    add_to_import_path(job.project)
    os.environ.update(job.env)
    with contextlib.ExitStack() as stack:
        if env_rank() == 0:
            if given.parent_holds_lock:
                inherit_lock(job.folder)
            stack.enter_context(lock(job.folder))
            configure_log(OmegaConf.create(escaped(job.logging)))
        return start_job(job, lambda text: _print_error_once(text, scratch))


def _exit_with_parent(parent_pid: int, scratch: Path) -> None:
    """When the parent dies, kill this process and its loader workers. The folder's lock is gone, so none may write."""
    while os.getppid() == parent_pid:
        time.sleep(0.2)
    shutil.rmtree(scratch, ignore_errors=True)
    if os.getpgrp() == os.getpid():
        os.killpg(os.getpid(), signal.SIGKILL)
    os.kill(os.getpid(), signal.SIGKILL)


def _print_error_once(text: str, scratch: Path) -> None:
    """Ranks often fail with the same error. Only the first prints it, and leaves a marker file for the others."""
    try:
        (scratch / hashlib.sha256(text.encode(errors="replace")).hexdigest()).touch(exist_ok=False)
    except FileExistsError:
        return
    except OSError:
        pass
    print_error(text)


if __name__ == "__main__":
    sys.exit(exit_status(lambda: main(Path(sys.argv[1]))))
