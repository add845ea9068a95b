"""What only a GPU shows. Tests that take the `accel` fixture run on one as well."""

import pytest
import torch
from torch.utils.data import DataLoader

import xltrain as xt
from tests.accel import test_layout_and_compile as checks
from tests.engine.test_processes import UNEQUAL, train
from tests.ranks import on_ranks
from tests.support import SGD, At, Claims, Ids, Net, assert_same, batches, engine, saved, weights

pytestmark = pytest.mark.gpu


class OnDevice(Net):
    def step(self, batch):
        x = batch.float().unsqueeze(1).expand(-1, 3).sin()
        return xt.Out(self.net(x).float().square().mean(), batch.ge(0).sum(), {"mean": x.mean()})


@pytest.mark.parametrize("nonfinite", ["stop", "skip"])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_the_host_never_waits_between_two_logs(precision, nonfinite):
    modes = [
        At(3, lambda run: torch.cuda.set_sync_debug_mode("error")),
        At(9, lambda run: torch.cuda.set_sync_debug_mode("default")),
    ]
    settings = {"precision": precision, "nonfinite": nonfinite, "accumulate_grad_batches": 2, "gradient_clip_val": 1.0}
    task = OnDevice()
    try:
        result = engine(accel="gpu", max_epochs=1, callbacks=modes, **settings).fit(
            task, DataLoader(Ids(160), 8, num_workers=1)
        )
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert result.steps == 10 and task.run.optimizers[0].param_groups[0]["fused"]


@pytest.mark.parametrize("mode", [True, "reduce-overhead"])
def test_compiled_steps_equal_eager_ones(mode):
    data = batches(range(64), 8)
    (found, result), (expected, eager) = (
        train(OnDevice, data, data, accel="gpu", optimizer=SGD, max_epochs=2, compile=each) for each in (mode, False)
    )
    assert_same(found, expected, 1e-5)
    assert result.metrics == pytest.approx(eager.metrics, abs=1e-5)


def test_two_gpus_equal_one_cpu_that_accumulates():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    data = Claims(UNEQUAL, 11)
    expected, _ = train(Net, data, max_epochs=2, accumulate_grad_batches=2)
    for found, _ in on_ranks(2, train, Net, data, accel="gpu", max_epochs=2):
        assert_same(found, expected, 1e-5)


@pytest.mark.parametrize("size", [100, 100_000, 1_000_000])
def test_batches_of_every_size_arrive_whole_without_a_wait(size):
    accel = xt.accel.Gpu(processes=1)
    accel.start(xt.accel.ProcessInfo())
    batch, sent = torch.zeros(size), []
    torch.cuda.set_sync_debug_mode("error")
    try:
        for number in range(20):
            sent += accel.send([batch.fill_(number)])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(each.is_cuda and each.eq(number).all() for number, each in enumerate(sent))


@pytest.mark.parametrize("axes", [2, 3])
def test_channels_last_equals_the_plain_loop(axes):
    checks.check_channels_last_equals_the_plain_loop("gpu", axes)


@pytest.mark.parametrize(("before", "after"), [(True, True), (True, False), (False, True)])
def test_a_resume_may_change_the_layout(tmp_path, before, after):
    checks.check_a_resume_may_change_the_layout("gpu", tmp_path, before, after)


def test_a_compiled_resume_is_exact(tmp_path):
    checks.check_a_compiled_resume_is_exact("gpu", tmp_path)


class Wide(OnDevice):
    def __init__(self):
        super().__init__(width=100_001)


class Snapshots(xt.Callback):
    """Checks each snapshot against the task, notes where its large tensors lie, and keeps that of one step."""

    def __init__(self, keep_at=None):
        self.keep_at, self.addresses, self.pinned = keep_at, [], []

    def on_save(self, run, snapshot):
        model, moments = snapshot.state["model"], snapshot.state["optimizers"][0]["optimizer"]["state"][0]
        assert_same(model, run.task)
        large = [model["net.0.weight"], moments["exp_avg"], moments["exp_avg_sq"]]
        assert all(each.untyped_storage().nbytes() == each.nbytes for each in large)
        self.addresses.append({each.data_ptr() for each in large})
        self.pinned.append(all(each.is_pinned() for each in large))
        if run.step == self.keep_at:
            self.kept, self.expected = model, weights(run.task)


def fit_and_save_each_step(folder, snapshots):
    callbacks, task = [snapshots, xt.callbacks.Checkpoint(every=1)], Wide()
    engine(accel="gpu", max_steps=3, run_dir=folder, callbacks=callbacks).fit(task, batches(range(64), 8))
    assert_same(saved(folder)["model"], task)


def test_snapshots_reuse_one_pinned_copy(tmp_path):
    fit_and_save_each_step(tmp_path, snapshots := Snapshots())
    assert len(snapshots.pinned) >= 3 and all(snapshots.pinned)
    assert len(set.union(*snapshots.addresses)) == 3


def test_a_snapshot_that_is_kept_never_changes_and_outlives_the_run(tmp_path):
    fit_and_save_each_step(tmp_path, snapshots := Snapshots(keep_at=1))
    assert_same(snapshots.kept, snapshots.expected)
    assert not snapshots.kept["net.0.weight"].is_pinned()
