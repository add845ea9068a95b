import pytest
import torch
from torch.utils.data import DataLoader

import xltrain as xt
from tests.ranks import on_ranks
from tests.support import Ids, Net, engine, logged, stop_at

pytestmark = pytest.mark.slow


def metrics():
    torchmetrics = pytest.importorskip("torchmetrics")
    pair = {"precision": torchmetrics.Precision("binary"), "recall": torchmetrics.Recall("binary")}
    return {
        "auroc": torchmetrics.AUROC("binary"),
        "both": torchmetrics.MetricCollection(pair),
        "each": torchmetrics.Accuracy("multiclass", num_classes=2, average=None),
        "pearson": torchmetrics.PearsonCorrCoef(),
    }


def update(metrics, ids):
    scores, labels = (torch.sin(ids * 1.0) + 1) / 2, (ids % 3 == 0).long()
    for name, metric in metrics.items():
        metric.update(
            (scores > 0.5).long() if name == "each" else scores, labels.float() if name == "pearson" else labels
        )


def expected(prefix, ids):
    own = metrics()
    update(own, torch.tensor(ids))
    auroc, both, each, pearson = (metric.compute() for metric in own.values())
    values = {
        "auroc": auroc,
        "each/0": each[0],
        "each/1": each[1],
        "pearson": pearson,
        **{f"both/{k}": v for k, v in both.items()},
    }
    return pytest.approx({f"{prefix}/{name}": value.item() for name, value in values.items()}, abs=1e-6)


class Scored(Net):
    def __init__(self):
        super().__init__()
        self.metrics = torch.nn.ModuleDict(metrics())

    def step(self, batch):
        update(self.metrics, batch)
        return xt.Out(self.loss(batch), metrics=dict(self.metrics))


def only(metrics, prefix):
    return {
        name: value
        for name, value in metrics.items()
        if name.startswith(prefix) and not name.endswith(("loss", "lr", "norm"))
    }


def fit(**settings):
    val = {"many": DataLoader(Ids(31), 7), "one": DataLoader(Ids(9), 9)}
    return engine(max_epochs=1, val_check_interval=2, **settings).fit(Scored(), DataLoader(Ids(50), 4), val).metrics


@pytest.mark.parametrize("world", [1, 3])
def test_metric_objects_are_exact_and_kept_apart_by_stage_and_loader(world):
    for found in on_ranks(world, fit):
        assert only(found, "train") == expected("train", range(50))
        assert only(found, "val/many") == expected("val/many", range(31))
        assert only(found, "val/one") == expected("val/one", range(9))


def test_a_running_metric_object_survives_a_resume(tmp_path):
    for callbacks in ([stop_at(5)], []):
        engine(max_epochs=1, run_dir=tmp_path, callbacks=callbacks).fit(Scored(), DataLoader(Ids(50), 4), resume="auto")
    assert only(logged(tmp_path)[-1], "train") == expected("train", range(50))
