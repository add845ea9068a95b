"""A real Slurm of one node, on loopback, that keeps all its files in one folder."""

import contextlib
import getpass
import os
import re
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

from tests.app.sweep.dashboard import eventually

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "srun", "scontrol")
PATH = f"{os.environ['PATH']}{os.pathsep}/usr/sbin"
# A requeued job waits for `cred_expire`. The node claims more CPUs than it has, so that jobs can wait side by side.
SETTINGS = """
ClusterName=tests
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
AuthInfo=socket={home}/munge.socket,cred_expire=10
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0,sched_min_interval=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=60
MinJobAge=3600
ReturnToService=2
NodeName=node NodeHostname={host} NodeAddr=127.0.0.1 CPUs=16
PartitionName=usual Nodes=node Default=YES PriorityTier=1
PartitionName=graceful Nodes=node PriorityTier=1 GraceTime=90
PartitionName=urgent Nodes=node PriorityTier=2 PreemptMode=OFF
"""


def missing():
    return [name for name in PROGRAMS if not shutil.which(name, path=PATH)]


class Cluster:
    def __init__(self, home):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("SLURM")}
        self.env = inherited | {"PATH": PATH, "SLURM_CONF": str(home / "slurm.conf"), "OMP_NUM_THREADS": "1"}

    def call(self, *command, cwd=None, check=True, timeout=240):
        done = subprocess.run(command, cwd=cwd, env=self.env, capture_output=True, text=True, timeout=timeout)
        assert done.returncode == 0 or not check, done.stdout + done.stderr
        return done.stdout + done.stderr

    def submit(self, script, *flags, cwd):
        return self.call("sbatch", "--parsable", "--open-mode=append", *flags, "--wrap", script, cwd=cwd).strip()

    def job(self, number):
        return dict(re.findall(r"(\w+)=(\S*)", self.call("scontrol", "show", "job", "--oneliner", number)))

    def ended(self, number, seconds=250):
        eventually(lambda: self.job(number)["JobState"] in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT"), seconds)
        return self.job(number)

    def is_idle(self):
        return self.call("sinfo", "--noheader", "--format=%T", check=False).split()[:1] == ["idle"]


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextlib.contextmanager
def _daemon(cluster, log, *command):
    with open(log, "w") as output, subprocess.Popen(command, env=cluster.env, stdout=output, stderr=output) as process:
        try:
            yield
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(20)
            process.kill()


@contextlib.contextmanager
def running():
    # A socket's path must be short, which pytest's folders are not.
    with tempfile.TemporaryDirectory(prefix="slurm-") as name, contextlib.ExitStack() as daemons:
        home = Path(name)
        home.chmod(0o755)
        for folder in ("state", "spool"):
            (home / folder).mkdir()
        (home / "munge.key").touch(0o600)
        (home / "munge.key").write_bytes(os.urandom(128))
        host = socket.gethostname().partition(".")[0]
        (home / "slurm.conf").write_text(
            SETTINGS.format(home=home, host=host, user=getpass.getuser(), ports=_free_ports(2))
        )
        cluster = Cluster(home)
        files = {"socket": "munge.socket", "key-file": "munge.key", "pid-file": "munge.pid", "seed-file": "munge.seed"}
        flags = [f"--{flag}={home / file}" for flag, file in files.items()]
        daemons.enter_context(_daemon(cluster, home / "munged.log", "munged", "--foreground", *flags))
        eventually((home / "munge.socket").exists, 30)
        daemons.enter_context(_daemon(cluster, home / "slurmctld.log", "slurmctld", "-D"))
        daemons.enter_context(_daemon(cluster, home / "slurmd.log", "slurmd", "-D", "-N", "node"))
        try:
            eventually(cluster.is_idle, 60)
            yield cluster
        finally:
            print(*(log.read_text() for log in home.glob("*.log")))
            cluster.call("scancel", "--full", "--signal=KILL", f"--user={getpass.getuser()}", check=False)
            eventually(cluster.is_idle, 70)
