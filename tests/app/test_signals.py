"""SIGUSR1 and SIGUSR2, which clusters send ahead of a time limit."""

import faulthandler
import os
import signal
import subprocess
import sys

import pytest
import torch


def signalled(name):
    return f"experiment=toy hydra.run.dir=run 'callbacks.stop={{_target_:toy.Signal,name:{name},step:5}}'"


@pytest.fixture
def usr1():
    before = signal.getsignal(signal.SIGUSR1)
    yield signal.SIGUSR1
    faulthandler.unregister(signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGUSR2], ids=lambda number: number.name)
def test_a_warning_saves_and_stops(toy_project, number):
    assert "resume=run" in toy_project.run(signalled(number.name), status=128 + number).out
    summary = toy_project.json("run/summary.json")
    assert (summary["status"], summary["reason"]) == ("interrupted", number.name)
    assert torch.load("run/checkpoints/last.pt")["step"] == summary["steps"] < 12
    assert signal.getsignal(number) == signal.SIG_DFL


def test_the_users_own_handler_stays(toy_project, usr1):
    heard = []
    signal.signal(usr1, lambda number, frame: heard.append(number))
    toy_project.run(signalled("SIGUSR1"))
    assert heard == [usr1] and toy_project.json("run/summary.json")["steps"] == 12


def test_so_does_one_that_the_users_module_sets_in_c(toy_project, usr1):
    dumps = "import faulthandler, signal\nfaulthandler.register(signal.SIGUSR1, open('stacks', 'w'))\n"
    toy_project.write("toy.py", (toy_project.root / "toy.py").read_text() + dumps)
    toy_project.run(signalled("SIGUSR1"))
    os.kill(os.getpid(), usr1)
    assert (toy_project.root / "stacks").read_text().count("Current thread") == 2


@pytest.mark.slow
def test_a_warning_to_every_process_leaves_the_ranks_and_their_workers_time_to_save(toy_project):
    everyone = """
class Everyone(xt.Callback):
    def on_step_end(self, run):
        if (run.step, run.rank) == (2, 1):
            os.killpg(0, signal.SIGUSR1)
            os.kill(os.getppid(), signal.SIGUSR1)
"""
    toy_project.write("toy.py", (toy_project.root / "toy.py").read_text() + everyone)
    arguments = "experiment=toy accel=cpu accel.processes=2 loader.num_workers=1 engine.max_epochs=1000"
    arguments += " callbacks.all._target_=toy.Everyone hydra.run.dir=run"
    done = subprocess.run([sys.executable, "-m", "xltrain", *arguments.split()], timeout=200)
    assert done.returncode == 128 + signal.SIGUSR1
    assert torch.load("run/checkpoints/last.pt")["step"] == toy_project.json("run/summary.json")["steps"]


@pytest.mark.slow
def test_an_engine_in_a_submitit_job_saves_before_it_is_requeued(toy_project):
    job = """
import torch, xltrain as xt, submitit, toy

class Train(submitit.helpers.Checkpointable):
    def __call__(self):
        stop = toy.Signal("SIGUSR2", step=4, once="warned")
        engine = xt.Engine(accel="cpu", max_epochs=2, run_dir="run", callbacks=[stop])
        engine.fit(toy.Line(), torch.utils.data.DataLoader(toy.points(), batch_size=4), resume="auto")
        return len(toy.SEEN["train"])

executor = submitit.LocalExecutor("logs")
executor.update_parameters(timeout_min=60)
print(executor.submit(Train()).result())
"""
    done = subprocess.run([sys.executable, "-c", job], capture_output=True, text=True, timeout=240)
    assert done.stdout.split()[-1:] == ["8"], done.stderr
