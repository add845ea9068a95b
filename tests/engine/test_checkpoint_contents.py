"""What checkpoints load into, and what they cost in memory."""

import gc
import threading
import weakref
from concurrent.futures import Future

import pytest
import torch
from torch import nn

import xltrain as xt
from tests.ranks import on_ranks
from tests.support import At, Net, assert_same, batches, engine, saved
from xltrain.callbacks import EMA, Checkpoint

DATA = batches(range(32), 8)


class Compiled(Net):
    """`depth` modules, one inside the other, are compiled. The first layer joins the training in mid-run."""

    def __init__(self, depth):
        super().__init__(norm=True)
        self.net[0].requires_grad_(False)
        self.layers = list(self.net)
        if depth > 1:
            for at in (0, 1):
                self.net[at] = torch.compile(self.net[at], backend="eager")
        if depth:
            self.net = torch.compile(self.net, backend="eager")

    def optimizers(self, make):
        return make(nn.ModuleList(self.layers[1:]))

    def loss(self, ids):
        with torch.compiler.set_stance("force_eager"):
            return super().loss(ids)

    def plain(self):
        return nn.Sequential(*self.layers)


def thaw(run):
    run.task.layers[0].requires_grad_(True)
    run.task.layers[1].eval()
    run.optimizers[0].add_param_group({"params": run.task.layers[0].parameters()})


@pytest.mark.parametrize(("before", "after"), [(0, 2), (2, 0), (1, 2)])
def test_weights_load_whichever_modules_are_compiled(before, after, tmp_path):
    def fit(depth, folder, epochs, **options):
        run = engine(max_epochs=epochs, run_dir=tmp_path / folder, callbacks=[EMA(0.5, buffers=True), At(2, thaw)])
        task = Compiled(depth)
        return task, run.fit(task, DATA, DATA, **options).metrics

    first, metrics = fit(before, "run", 1)
    assert saved(tmp_path / "run")["model"].keys() == first.state_dict().keys()
    best = tmp_path / "run" / "checkpoints" / "best.pt"
    assert engine().evaluate(Compiled(after), DATA, best)["test/loss"] == metrics["val/loss"]
    assert_same(fit(after, "init", 0, init=tmp_path / "run")[0].plain(), first.plain())
    whole, expected = fit(0, "whole", 2)
    for resumed, found in (fit(after, "branch", 2, resume=best), fit(after, "run", 2, resume="auto")):
        assert_same(resumed.plain(), whole.plain())
        assert found == expected


def copies_of_the_large_buffer():
    """How many tensors of its size are alive, other than the task's own."""
    gc.collect()
    found = [each for each in gc.get_objects() if type(each) is torch.Tensor and each.shape == (5_000_001,)]
    return len({each.data_ptr() for each in found}) - 1


def large_task():
    task = Net()
    task.register_buffer("large", torch.zeros(5_000_001))
    return task


@pytest.mark.slow
def test_a_run_holds_one_copy_of_its_state_at_most_and_none_after_a_resume(tmp_path):
    counts = {"saving": [], "resumed": []}

    class Counts(xt.Callback):
        def on_save(self, run, snapshot):
            counts["saving"].append(copies_of_the_large_buffer())

        def on_epoch_start(self, run):
            if run.resumed_from:
                counts["resumed"].append(copies_of_the_large_buffer())

    for epochs in (1, 2):
        run = engine(max_epochs=epochs, run_dir=tmp_path, callbacks=[Counts(), Checkpoint(every=1), EMA(0.5)])
        run.fit(large_task(), DATA[:2], DATA[:1], resume="auto")
    assert counts == {"saving": [1] * 4, "resumed": [0]}


def test_the_next_snapshot_waits_for_a_write_in_the_background(tmp_path):
    class Uploads(xt.Callback):
        def __init__(self):
            self.steps, self.write, self.earlier = [], None, lambda: None

        def on_step_end(self, run):
            run.request_checkpoint(agreed=True)
            if self.write:
                threading.Timer(0.01, self.write.set_result, [None]).start()

        def on_save(self, run, snapshot):
            assert (self.write is None or self.write.done()) and self.earlier() is None
            self.steps.append(snapshot.state["step"])
            self.write, self.earlier = Future(), weakref.ref(snapshot.state["model"]["net.0.bias"])
            return self.write

    engine(max_epochs=1, run_dir=tmp_path, callbacks=[uploads := Uploads()]).fit(Net(), DATA)
    assert uploads.steps == [1, 2, 3, 4]


def resumed_large(folder):
    for epochs in (1, 2):
        task = large_task()
        task.large += epochs
        engine(max_epochs=epochs, run_dir=folder).fit(task, DATA, resume="auto")
    return task.large.unique().tolist()


@pytest.mark.slow
def test_large_tensors_reach_every_process(tmp_path):
    assert on_ranks(2, resumed_large, tmp_path) == [[1.0]] * 2


def test_a_large_task_that_was_dropped_is_freed_before_the_next_run():
    task = Net()
    task.large = nn.Parameter(torch.zeros(5_000_000), requires_grad=False)
    engine(max_steps=1).fit(task, DATA)
    earlier, alive = weakref.ref(task), []
    del task
    engine(max_steps=1, callbacks=[At(1, lambda run: alive.append(earlier()))]).fit(Net(), DATA)
    assert alive == [None]
