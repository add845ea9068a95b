"""The buffers that go with EMA's averaged weights."""

import functools

import pytest
import torch
from torch import nn

import xltrain as xt
from tests.support import SGD, At, Net, assert_same, batches, engine, features, saved, weights
from xltrain.callbacks import EMA

DATA = batches(range(32), 8)


def test_batch_norms_statistics_are_averaged_by_default(accel, tmp_path):
    task = Net(norm=True)
    history = [weights(task)]
    callbacks = [EMA(0.6), At(range(9), lambda run: history.append(weights(run.task)))]
    engine(accel=accel, optimizer=SGD, max_epochs=1, run_dir=tmp_path, callbacks=callbacks).fit(task, DATA, DATA)
    average = functools.reduce(lambda old, new: {name: 0.6 * old[name] + 0.4 * new[name] for name in new}, history)
    average["net.1.num_batches_tracked"] = torch.tensor(4)
    assert_same(saved(tmp_path, "best")["model"], average, 1e-6)


class Normalised(xt.Task):
    def __init__(self, spectral_norm):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.up = spectral_norm(nn.Linear(3, 4)), spectral_norm(nn.ConvTranspose1d(4, 4, 2))

    def step(self, ids):
        x, y = features(ids)
        return (self.up(self.linear(x).tanh()[..., None]).sum((1, 2)) - y[:, 0]).square().mean()


@pytest.mark.parametrize("spectral_norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
@pytest.mark.parametrize("buffers", [False, True])
def test_spectral_norm_divides_the_averaged_weights_by_their_own_norm(accel, spectral_norm, buffers, tmp_path):
    adam, ema = functools.partial(torch.optim.Adam, lr=0.2), EMA(0.8, buffers)
    run = engine(accel=accel, optimizer=adam, max_epochs=2, val_check_interval=8, run_dir=tmp_path, callbacks=[ema])
    result = run.fit(Normalised(spectral_norm), DATA, DATA[:1])
    best = xt.load(tmp_path, task=Normalised(spectral_norm))
    assert best.step(DATA[0]).item() == pytest.approx(result.metrics["val/loss"], 1e-4)
    for matrix in (best.linear.weight, best.up.weight.transpose(0, 1).flatten(1)):
        assert torch.linalg.matrix_norm(matrix, 2).item() == pytest.approx(1, 1e-3)
