"""Lightning scripts on 8 XLA devices, with only their Trainer changed."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset

from tests.lightning_adapter.modules import classes, loader
from tests.lightning_adapter.test_against_lightning import QUIET
from xltrain.experiments.mnist_data import sample
from xltrain.lightning import Trainer

pytestmark = [pytest.mark.xla, pytest.mark.filterwarnings("ignore")]
ON_XLA = {**QUIET, "accelerator": "xla_cpu", "devices": 8}


class Digits(IterableDataset):
    """The bundled MNIST, with no length and no care for workers."""

    def __init__(self, split, count):
        self.digits, self.count = sample(split), count

    def __iter__(self):
        return (self.digits[index] for index in range(self.count))


class DynamicBatches(IterableDataset):
    """Batches of about 96 tokens: the longer the rows, the fewer."""

    def __iter__(self):
        for index in range(12):
            length = (4, 6, 12)[index % 3]
            yield torch.randint(9, (96 // length, length), generator=torch.Generator().manual_seed(index))


class Counts:
    """XLA's executions and compiles so far, at the start of some steps."""

    def __init__(self, pl, *steps):
        self.found = []
        self.callback = pl.callbacks.LambdaCallback(
            on_train_batch_start=lambda trainer, *_: trainer.global_step in steps and self._count()
        )

    def _count(self):
        import torch_xla.core.xla_model as xm
        from torch_xla.debug import metrics

        xm.wait_device_ops()
        self.found.append([metrics.metric_data(name)[0] for name in ("ExecuteReplicatedTime", "CompileTime")])


def test_a_classifier_on_a_stream_without_a_length(pl):
    import torchmetrics

    class Classifier(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Flatten(), nn.Linear(784, 16), nn.ReLU(), nn.Linear(16, 10))
            self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=10, validate_args=False)
            self.validated = []

        def training_step(self, batch, batch_idx):
            loss = F.cross_entropy(self.net(batch[0]), batch[1])
            self.log("train_loss", loss, on_epoch=True, prog_bar=True)
            return loss

        def validation_step(self, batch, batch_idx):
            self.accuracy.update(self.net(batch[0]), batch[1])
            self.log("val_acc", self.accuracy)

        def on_validation_end(self):
            self.validated.append(self.global_step)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 1e-3)

    module, counts = Classifier(), Counts(pl, 305, 345, 905)
    trainer = Trainer(
        accelerator="xla_cpu",
        devices=8,
        max_epochs=10,
        limit_train_batches=100,
        val_check_interval=100,
        callbacks=counts.callback,
    )
    trainer.fit(
        module, DataLoader(Digits("train", 2400), 8, num_workers=4), DataLoader(Digits("test", 64), 16, num_workers=4)
    )
    assert module.validated == list(range(0, 1001, 100))
    assert trainer.callback_metrics["val_acc"] > 0.75
    first, second, last = counts.found
    assert second[0] - first[0] == 40, "a step is one execution"
    assert last[1] == first[1], "later epochs compile nothing"
    saved = Classifier.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    assert saved.net[1].weight.equal(module.net[1].weight)


def test_a_dataset_that_makes_its_own_batches(pl):
    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.net = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 9))

        def training_step(self, batch, batch_idx):
            loss = F.cross_entropy(self.net(batch).flatten(0, 1), batch.flatten())
            self.log("loss", loss, on_epoch=True)
            return loss

        def train_dataloader(self):
            return DataLoader(DynamicBatches(), batch_size=None)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    assert_as_in_lightning(pl, Model)


def test_schedulers_clipping_and_torchmetrics(pl):
    data = loader(32), loader(16, 1)
    assert_as_in_lightning(pl, classes(pl).Metrics, *data, gradient_clip_val=0.2, accumulate_grad_batches=2)


def assert_as_in_lightning(pl, kind, *data, **settings):
    found = []
    for trainer in (Trainer(**ON_XLA, max_epochs=2, **settings), pl.Trainer(**QUIET, max_epochs=2, **settings)):
        module = kind()
        trainer.fit(module, *data)
        found.append((module.state_dict(), dict(trainer.callback_metrics)))
    torch.testing.assert_close(*found, atol=1e-5, rtol=1e-5)
