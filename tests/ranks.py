"""Runs a function in real processes that have torchrun's environment, on loopback.

They are forked from a server that has imported torch, so starting one takes no time.
"""

import contextlib
import multiprocessing
import os
import pickle
import signal
import socket
import time
import traceback

import torch.distributed as dist

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.preloaded"])
_started = []


class Failed:
    """What a process raised."""

    def __init__(self, error):
        self.kind, self.text, self.trace = type(error).__name__, str(error), traceback.format_exc()

    def __repr__(self):
        return self.trace


def _main(pipe, environment, function, args, kwargs):
    os.setsid()
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)
    try:
        pipe.send_bytes(pickle.dumps(function(*args, **kwargs)))
    except Exception as error:
        pipe.send_bytes(pickle.dumps(Failed(error)))
        raise SystemExit(1) from None


class Ranks:
    def __init__(self, world, function, *args, **kwargs):
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        self._store = dist.TCPStore(
            "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        shared = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": port,
            "WORLD_SIZE": world,
            "LOCAL_WORLD_SIZE": world,
            "TORCHELASTIC_USE_AGENT_STORE": True,
            "GLOO_SOCKET_IFNAME": next(name for _, name in socket.if_nameindex() if name.startswith("lo")),
        }
        self.processes, self._pipes = [], []
        for rank in range(world):
            environment = {key: str(value) for key, value in {**shared, "RANK": rank, "LOCAL_RANK": rank}.items()}
            ours, theirs = _context.Pipe(duplex=False)
            process = _context.Process(target=_main, args=(theirs, environment, function, args, kwargs))
            process.start()
            theirs.close()
            self.processes.append(process)
            self._pipes.append(ours)
            _started.append(process)

    def outcomes(self, seconds=240):
        """What each process returned or raised; None if it exited without either."""
        deadline, outcomes = time.monotonic() + seconds, []
        for pipe in self._pipes:
            assert pipe.poll(max(deadline - time.monotonic(), 0)), "a process hangs"
            try:
                outcomes.append(pickle.loads(pipe.recv_bytes()))
            except EOFError:
                outcomes.append(None)
        for process in self.processes:
            process.join(max(deadline - time.monotonic(), 0))
            assert process.exitcode is not None, "a process does not exit"
        return outcomes

    @property
    def exit_codes(self):
        return [process.exitcode for process in self.processes]

    def left_nothing(self):
        """Whether the processes' groups empty out, workers included."""
        groups = {str(process.pid) for process in self.processes}
        return wait_for(lambda: not groups & _living_groups(), must=False)


def _living_groups():
    groups = set()
    for name in filter(str.isdigit, os.listdir("/proc") if os.path.isdir("/proc") else ()):
        with contextlib.suppress(OSError), open(f"/proc/{name}/stat") as file:
            state, _, group = file.read().rpartition(")")[2].split()[:3]
            if state != "Z":
                groups.add(group)
    return groups


def on_ranks(world, function, *args, **kwargs):
    """What `function` returns on each of `world` processes."""
    ranks = Ranks(world, function, *args, **kwargs)
    outcomes = ranks.outcomes()
    assert not any(isinstance(outcome, Failed) for outcome in outcomes), "\n".join(map(repr, outcomes))
    assert ranks.exit_codes == [0] * world
    return outcomes


def _alone(function, args):
    os.setsid()
    multiprocessing.set_start_method("fork", force=True)
    function(*args)


def exit_code_of(function, *args, seconds=280):
    """Calls it in a process that is no rank."""
    process = _context.Process(target=_alone, args=(function, args))
    process.start()
    _started.append(process)
    process.join(seconds)
    assert process.exitcode is not None, "the process hangs"
    return process.exitcode


def wait_for(condition, seconds=60, must=True):
    deadline = time.monotonic() + (seconds if must else 15)
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert met or not must, "waited in vain"
    return bool(met)


def end_all():
    while _started:
        process = _started.pop()
        if process.is_alive():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
        process.join(10)
