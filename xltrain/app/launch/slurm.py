"""Makes the tasks of `srun -n N` the ranks of one run, if they were all given the same config.

They may have been given different ones, or may not all run xltrain. So each tells the first task what it has, over a
plain socket and within a time limit, and that one decides for all.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import socket
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from xltrain._utils.console import logger
from xltrain.app.launch.rendezvous import LOOPBACK, gloo_on_loopback, hosted_store, is_launched
from xltrain.app.process import print_error

_WAIT_SECONDS = 120.0
# Below the ports that Linux gives to outgoing connections.
_PORTS = range(20000, 30000)


@dataclass(frozen=True)
class SrunTask:
    """One task of a job step, as Slurm's variables describe it."""

    number: int
    tasks: int
    node: int
    nodes: int
    step: str

    @classmethod
    def of_this_process(cls) -> SrunTask | None:
        """None unless `srun` started several, and nothing has given them ranks. A batch script itself is in no step."""
        env = os.environ
        if is_launched() or int(env.get("SLURM_STEP_NUM_TASKS", 1)) < 2 or "SLURM_PROCID" not in env:
            return None
        return cls(
            number=int(env["SLURM_PROCID"]),
            tasks=int(env["SLURM_STEP_NUM_TASKS"]),
            node=int(env.get("SLURM_NODEID", 0)),
            nodes=int(env.get("SLURM_STEP_NUM_NODES", 1)),
            step=f"{env.get('SLURM_JOB_ID', 0)}.{env.get('SLURM_STEP_ID', 0)}",
        )

    @property
    def port(self) -> int:
        job, step = map(int, self.step.split("."))
        return _PORTS[(job * 101 + step) % len(_PORTS)]

    def first_host(self) -> str:
        if self.nodes == 1:
            return LOOPBACK
        if "MASTER_ADDR" in os.environ:
            return os.environ["MASTER_ADDR"]
        return _scontrol("show", "hostnames", os.environ["SLURM_STEP_NODELIST"]).split()[0]

    def listen(self, port: int) -> socket.socket:
        interface = ""
        if self.nodes == 1:
            interface = LOOPBACK
        return socket.create_server((interface, port), backlog=socket.SOMAXCONN)


@contextlib.contextmanager
def join_srun_tasks(task: SrunTask, fingerprint: str | None) -> Iterator[None]:
    """Give this process torchrun's variables if all tasks have this `fingerprint`, which is None to run apart."""
    card = {"step": task.step, "task": task.number, "node": task.node, "config": fingerprint}
    listener = None
    try:
        if task.number == 0:
            listener = task.listen(0)
            verdict = _decide(task, card, store_port=listener.getsockname()[1])
        else:
            verdict = _ask(task, card)
    except (OSError, ValueError) as error:
        verdict = None
        print_error(
            f"Warning: Slurm's {task.tasks} tasks could not compare their configs ({error}), so task {task.number} "
            "runs by itself. To make them one run, start them with torchrun."
        )
    with contextlib.ExitStack() as stack:
        if listener:
            stack.enter_context(listener)
        if verdict:
            os.environ.update(_environment(task, verdict))
        if verdict and listener:
            stack.enter_context(hosted_store(listener))
        yield


def warn_of_idle_devices(processes: int) -> None:
    """`processes` is how many the device would have launched on this host. The tasks of `srun` launch none."""
    tasks_here = int(os.environ.get("LOCAL_WORLD_SIZE", processes))
    by_srun = "SLURM_STEP_NUM_TASKS" in os.environ and "TORCHELASTIC_RUN_ID" not in os.environ
    if by_srun and tasks_here < processes:
        print_error(
            f"Warning: each of Slurm's tasks drives one device, so the run uses {tasks_here} of this node's "
            f"{processes}. Give srun --ntasks-per-node={processes}."
        )


def _decide(task: SrunTask, own: dict[str, Any], store_port: int) -> dict[str, Any] | None:
    """Hear every task, and answer them all alike: where the ranks meet, or None if each runs by itself."""
    with contextlib.ExitStack() as stack:
        with task.listen(task.port) as server:
            callers = _hear_all(server, task, stack)
        cards = [own, *(callers[number][0] for number in sorted(callers))]
        verdict = None
        if own["config"] is not None and all(card["config"] == own["config"] for card in cards):
            verdict = {"port": store_port, "nodes": [card["node"] for card in cards]}
            logger.info(f"Slurm's {task.tasks} tasks have the same config, so they are the ranks of one run.")
        elif own["config"] is not None:
            logger.info(f"Slurm's {task.tasks} tasks have different configs, so each is a run of its own.")
        for _, connection in callers.values():
            _send(connection, verdict)
    return verdict


def _hear_all(
    server: socket.socket, task: SrunTask, stack: contextlib.ExitStack
) -> dict[int, tuple[dict[str, Any], socket.socket]]:
    callers: dict[int, tuple[dict[str, Any], socket.socket]] = {}
    deadline = time.monotonic() + _WAIT_SECONDS
    while len(callers) < task.tasks - 1:
        server.settimeout(max(deadline - time.monotonic(), 0.001))
        connection = stack.enter_context(server.accept()[0])
        connection.settimeout(10)
        # Anything may call at a port, such as another job's task.
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            card = _receive(connection)
            if card["step"] == task.step and card["task"] in range(1, task.tasks):
                callers[card["task"]] = card, connection
    return callers


def _ask(task: SrunTask, card: dict[str, Any]) -> dict[str, Any] | None:
    address = task.first_host(), task.port
    deadline = time.monotonic() + _WAIT_SECONDS
    while True:
        try:
            connection = socket.create_connection(address, timeout=10)
            break
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)
    with connection:
        # The first task answers or hangs up within its own time limit.
        connection.settimeout(2 * _WAIT_SECONDS)
        _send(connection, card)
        return _receive(connection)


def _send(connection: socket.socket, message: Any) -> None:
    connection.sendall(json.dumps(message).encode() + b"\n")


def _receive(connection: socket.socket) -> Any:
    with connection.makefile("rb") as stream:
        line = stream.readline(1 << 20)
    if not line:
        raise OSError("not all of them came")
    return json.loads(line)


def _environment(task: SrunTask, verdict: dict[str, Any]) -> dict[str, str]:
    nodes = verdict["nodes"]
    values: dict[str, object] = {
        "RANK": task.number,
        "WORLD_SIZE": task.tasks,
        "LOCAL_RANK": nodes[: task.number].count(task.node),
        "LOCAL_WORLD_SIZE": nodes.count(task.node),
        "GROUP_RANK": task.node,
        "GROUP_WORLD_SIZE": task.nodes,
        "MASTER_ADDR": task.first_host(),
        "MASTER_PORT": verdict["port"],
        "TORCHELASTIC_USE_AGENT_STORE": True,
    }
    if task.nodes == 1:
        values |= gloo_on_loopback()
    return {name: str(value) for name, value in values.items()}


def slurm_job_info() -> dict[str, str]:
    """The fields of `scontrol show job`. Empty outside Slurm, or if it does not answer."""
    if "SLURM_JOB_ID" not in os.environ:
        return {}
    try:
        shown = _scontrol("show", "job", "--oneliner", _job_id())
    except OSError:
        return {}
    # Texts of the user's, such as the command, come after these fields and may look like any of them.
    return dict(reversed(re.findall(r"(\w+)=(\S*)", shown.partition(" UserId=")[2])))


def requeue_slurm_job() -> bool:
    """Send the job back to the queue, which ends its processes. Returns whether Slurm agreed."""
    try:
        _scontrol("requeue", _job_id())
    except OSError as error:
        print_error(f"Warning: Slurm did not requeue job {_job_id()}: {error}. Submit it again, with sbatch --requeue.")
        return False
    return True


def _scontrol(*arguments: str) -> str:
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
