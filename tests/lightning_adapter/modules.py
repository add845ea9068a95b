"""LightningModules of different habits, each with its trainer's arguments and its data, for either package."""

import functools
from types import SimpleNamespace

import torch
import torchmetrics
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset, TensorDataset


def samples(count, seed):
    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, inputs[:, :3].argmax(1))


def loader(count=37, seed=0, batch_size=8):
    return DataLoader(samples(count, seed), batch_size)


class Stream(IterableDataset):
    def __init__(self, count=37, seed=0):
        self.samples = samples(count, seed)

    def __iter__(self):
        return (self.samples[index] for index in range(len(self.samples)))


class Scaled(TensorDataset):
    factor = 0

    def __init__(self):
        super().__init__(*samples(37, 0).tensors)

    def __getitem__(self, index):
        return self.tensors[0][index] * self.factor, self.tensors[1][index]


@functools.cache
def classes(pl):
    class Recorder(pl.loggers.Logger):
        name, version = "recorder", 0

        def __init__(self):
            super().__init__()
            self.rows, self.hparams = [], None

        def log_metrics(self, metrics, step=None):
            self.rows.append((step, dict(metrics)))

        def log_hyperparams(self, params):
            self.hparams = dict(params)

    class Plain(pl.LightningModule):
        def __init__(self, width=8, lr=0.1):
            super().__init__()
            self.save_hyperparameters("width", "lr")
            torch.manual_seed(0)
            self.net = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 3))
            self.scale = nn.Parameter(torch.ones(1))

        def forward(self, inputs):
            return self.net(inputs) * self.scale

        def loss(self, batch):
            return F.cross_entropy(self(batch[0]), batch[1])

        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            self.log("train_loss", loss, prog_bar=True)
            return loss

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", self.loss(batch), prog_bar=True)

        def test_step(self, batch):
            self.log("test_loss", self.loss(batch))

        def predict_step(self, batch, batch_idx, dataloader_idx=0):
            return self(batch[0]) + batch_idx + 10 * dataloader_idx

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.hparams.lr, momentum=0.5)

    class Levels(Plain):
        """Every option of self.log, and a scheduler by epochs."""

        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            self.log("loss", loss, on_step=True, on_epoch=True)
            self.log("rows", float(len(batch[0])), on_step=False, on_epoch=True, reduce_fx="sum")
            self.log_dict({"worst": loss, "index": float(batch_idx)}, on_step=False, on_epoch=True, reduce_fx=torch.max)
            self.log("by_batch", loss, on_step=False, on_epoch=True, batch_size=1)
            self.log("hidden", loss, logger=False)
            return {"loss": loss, "extra": batch_idx}

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.log("seen", outputs["loss"] + outputs["extra"] + self.global_step)

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", self.loss(batch), on_step=True, on_epoch=True)
            self.log("val_least", self.loss(batch), reduce_fx="min")

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [lr_scheduler.StepLR(optimizer, 1, 0.5)]

    class Metrics(Plain):
        """torchmetrics: logged objects, a collection, and a best value that lasts over validations."""

        def __init__(self, **hparams):
            super().__init__(**hparams)
            self.train_acc = torchmetrics.Accuracy("multiclass", num_classes=3)
            kinds = torchmetrics.F1Score, torchmetrics.AUROC
            self.scores = torchmetrics.MetricCollection([kind("multiclass", num_classes=3) for kind in kinds])
            self.val_mean, self.best = torchmetrics.MeanMetric(), torchmetrics.MaxMetric()

        def on_train_start(self):
            self.best.reset()

        def training_step(self, batch, batch_idx):
            self.train_acc(self(batch[0]), batch[1])
            self.log("acc", self.train_acc, on_step=True, on_epoch=True)
            return super().training_step(batch, batch_idx)

        def validation_step(self, batch, batch_idx):
            self.scores.update(self(batch[0]), batch[1])
            self.val_mean.update(self.loss(batch), len(batch[0]))
            self.log_dict(self.scores)
            self.log("val_loss", self.val_mean)

        def on_validation_epoch_end(self):
            self.best.update(self.val_mean.compute())
            self.log("val_worst", self.best.compute())

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 0.01)
            scheduler = lr_scheduler.OneCycleLR(optimizer, 0.05, self.trainer.estimated_stepping_batches)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    class Collects(Plain):
        """Keeps outputs in lists, and has a plateau scheduler on what it computes from them."""

        def __init__(self):
            super().__init__()
            self.outputs, self.history = [], []

        def validation_step(self, batch, batch_idx):
            self.outputs.append(self.loss(batch))

        def on_validation_epoch_end(self):
            gathered = self.all_gather(torch.stack(self.outputs))
            self.history.append(self.trainer.sanity_checking)
            self.log_dict({"val_loss": gathered.mean(), "validations": float(len(self.history))})
            self.outputs.clear()

        def on_train_epoch_end(self):
            self.log("lr", self.optimizers().param_groups[0]["lr"] + self.trainer.callback_metrics["val_loss"])

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0)
            return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "val_loss"}

    class TwoLoaders(Plain):
        def training_step(self, batch, batch_idx):
            return self.loss(batch["a"]) + self.loss(batch["b"])

        def validation_step(self, batch, batch_idx, dataloader_idx):
            self.log("val_loss", self.loss(batch))
            self.log(f"own_{dataloader_idx}", self.loss(batch) + batch_idx, add_dataloader_idx=False)

    class Skips(Plain):
        """Passes over batches, changes its gradients, and advances two schedulers at their own frequencies."""

        def training_step(self, batch, batch_idx):
            return None if batch_idx == 1 else super().training_step(batch, batch_idx)

        def on_before_optimizer_step(self, optimizer):
            if self.scale.grad is not None:
                self.scale.grad *= 3

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            first = {"scheduler": lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step", "frequency": 2}
            return [optimizer], [first, {"scheduler": lr_scheduler.ExponentialLR(optimizer, 0.7), "frequency": 2}]

    class OwnData(Plain):
        """Has its data hooks, builds a layer in setup, and changes its batches."""

        def setup(self, stage):
            self.size = 37
            if stage == "fit":
                self.norm = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))

        def forward(self, inputs):
            return super().forward(self.norm(inputs))

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0] * (2 if self.trainer.training else 1), batch[1]

        def train_dataloader(self):
            return loader(self.size)

        def val_dataloader(self):
            return loader(19, 1)

    class Curriculum(Plain):
        """Changes its dataset as each epoch begins."""

        def train_dataloader(self):
            return DataLoader(Scaled(), 8)

        def on_train_epoch_start(self):
            self.trainer.train_dataloader.dataset.factor = 1 + self.current_epoch

    class Reloads(Plain):
        def train_dataloader(self):
            return loader(32 + 16 * self.current_epoch, self.current_epoch)

        def val_dataloader(self):
            return loader(19, 9 + self.current_epoch)

    class Closure(Plain):
        def training_step(self, batch):
            return self.loss(batch)

        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), 0.1, max_iter=2)

    class Data(pl.LightningDataModule):
        def __init__(self, batch_size=8):
            super().__init__()
            self.save_hyperparameters()
            self.calls = []

        def prepare_data(self):
            self.calls.append("prepare_data")

        def setup(self, stage):
            self.calls.append(f"setup {stage.value}" if hasattr(stage, "value") else f"setup {stage}")

        def teardown(self, stage):
            self.calls.append("teardown")

        def train_dataloader(self):
            return DataLoader(Stream(), self.hparams.batch_size)

        def val_dataloader(self):
            return loader(19, 1)

        def test_dataloader(self):
            return loader(21, 2)

    return SimpleNamespace(**{name: each for name, each in locals().items() if isinstance(each, type)})
