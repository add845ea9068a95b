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
        if name.startswith(prefix) and not name.endswith(("loss", "lr", "norm", "norm_max"))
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


class Ranked(xt.Task):
    def __init__(self):
        super().__init__()
        torchmetrics = pytest.importorskip("torchmetrics")
        torch.manual_seed(0)
        self.net = torch.nn.Linear(4, 3)
        both = [kind("multiclass", num_classes=3) for kind in (torchmetrics.AUROC, torchmetrics.AveragePrecision)]
        self.ranking, self.spearman = torchmetrics.MetricCollection(both), torchmetrics.SpearmanCorrCoef()

    def step(self, batch):
        logits = self.net(batch[0])
        self.ranking.update(logits.detach(), batch[1])
        self.spearman.update(logits[:, 0].detach(), batch[0][:, 0])
        return xt.Out(logits.square().mean(), metrics={"ranking": self.ranking, "spearman": self.spearman})


@pytest.mark.xla
def test_on_xla_metrics_that_keep_their_inputs_give_the_cpus_values_and_stop_compiling():
    data = [(x, torch.arange(8) % 3) for x in torch.randn(10, 8, 4, generator=torch.Generator().manual_seed(0))]
    _, again, on_the_cpu = (
        engine(accel=accel, max_epochs=2).fit(Ranked(), data, data) for accel in ("xla_cpu", "xla_cpu", "cpu")
    )
    assert again.metrics == pytest.approx(on_the_cpu.metrics, abs=1e-5)
    assert again.compiles <= 4


@pytest.mark.xla
def test_on_xla_a_confusion_matrix_outlives_the_sanity_run():
    torchmetrics = pytest.importorskip("torchmetrics")

    class Confused(xt.Task):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))
            self.kappa = torchmetrics.CohenKappa("multiclass", num_classes=3, validate_args=False)

        def step(self, labels):
            self.kappa.update(labels.clamp(max=1), labels)
            return xt.Out((self.weight * labels).mean(), metrics={"kappa": self.kappa})

    data = [torch.arange(8) % 3] * 2
    found, expected = (engine(accel=each, max_epochs=2).fit(Confused(), data, data) for each in ("xla_cpu", "cpu"))
    assert found.metrics == pytest.approx(expected.metrics, abs=1e-5)


def test_curves_and_long_vectors_are_not_logged_point_by_point():
    torchmetrics = pytest.importorskip("torchmetrics")

    class Curves(xt.Task):
        def __init__(self):
            super().__init__()
            curves = {
                "roc": torchmetrics.ROC("multiclass", num_classes=101),
                "binned": torchmetrics.PrecisionRecallCurve("multiclass", num_classes=101, thresholds=5),
                "each": torchmetrics.Accuracy("multiclass", num_classes=101, average=None),
                "top1": torchmetrics.Accuracy("multiclass", num_classes=101),
            }
            self.curves = torch.nn.ModuleDict(curves)

        def eval_step(self, labels):
            for curve in self.curves.values():
                curve.update(torch.eye(101)[labels], labels)
            return xt.Out(None, metrics=dict(self.curves))

    found = engine().validate(Curves(), [torch.arange(101)])
    assert {name: value for name, value in found.items() if isinstance(value, float)} == {"val/top1": 1}


@pytest.mark.parametrize(("isolates", "count"), [(True, 0), (False, 8)])
def test_a_task_may_keep_its_metrics_over_evaluations(isolates, count):
    class Counts(Net):
        isolates_torchmetrics = isolates

        def eval_step(self, batch):
            self.seen.update(len(batch))
            return self.step(batch)

    task = Counts()
    task.seen = pytest.importorskip("torchmetrics").SumMetric()
    for _ in range(2):
        engine().evaluate(task, [torch.arange(4.0)])
    assert task.seen.sum_value == count
