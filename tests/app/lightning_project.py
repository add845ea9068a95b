"""A user's Lightning code, which the tests copy into a project. `NAMESPACE` is replaced there."""

import importlib
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

pl = importlib.import_module("NAMESPACE")


def points(size=24):
    x = torch.linspace(-1, 1, 2 * size).reshape(size, 2)
    return TensorDataset(x, x.sum(1, keepdim=True).sin())


class Trains(pl.LightningModule):
    def __init__(self, width=4, lr=0.1):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(2, width), nn.Tanh(), nn.Linear(width, 1))

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        return nn.functional.mse_loss(self(batch[0]), batch[1])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.hparams.lr, momentum=0.9)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


class Net(Trains):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, 0), sync_dist=True)

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.training_step(batch, 0), sync_dist=True)

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return self(batch[0]) + dataloader_idx


class LateLayers(Net):
    def setup(self, stage):
        if not hasattr(self, "head"):
            self.head = nn.Linear(1, self.trainer.datamodule.outputs)

    def forward(self, x):
        return self.head(self.net(x))


class Shifted(Net):
    shift = 0

    def on_train_epoch_end(self):
        self.shift += 1

    def on_save_checkpoint(self, checkpoint):
        checkpoint["shift"] = self.shift

    def on_load_checkpoint(self, checkpoint):
        self.shift = checkpoint["shift"]

    def test_step(self, batch, batch_idx):
        self.log("test_shift", float(self.shift))


class Planned(Net):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.hparams.lr)
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": cycle, "interval": "step"}]


class OwnData(Trains):
    def setup(self, stage):
        self.points = points()

    def train_dataloader(self):
        return DataLoader(self.points, 4)


class Points(pl.LightningDataModule):
    def __init__(self, batch_size=4):
        super().__init__()
        self.batch_size = batch_size

    def setup(self, stage):
        self.outputs = 1
        self.parts = {"fit": points(), "test": points(9), "validate": None, "predict": None}[stage]

    def train_dataloader(self):
        return DataLoader(self.parts, self.batch_size)

    def val_dataloader(self):
        return DataLoader(points(6), self.batch_size)

    def test_dataloader(self):
        return DataLoader(self.parts, self.batch_size)

    def predict_dataloader(self):
        return [DataLoader(points(3), batch_size=3), DataLoader(points(3), batch_size=3)]


class RandomSplit(pl.LightningDataModule):
    def prepare_data(self):
        with open("prepared", "a") as file:
            file.write(f"{torch.rand(1).item()}\n")

    def setup(self, stage):
        assert Path("prepared").exists()
        self.train, self.val, self.test = random_split(points(), [16, 4, 4])
        Path(f"split-{stage}-{self.trainer.global_rank}").write_text(str(self.test.indices))

    def train_dataloader(self):
        return DataLoader(self.train, 4, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val, 2)

    def test_dataloader(self):
        return DataLoader(self.test, 2)


class Scaled(Points):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return 2 * batch[0], batch[1]


class Empty(pl.LightningDataModule):
    pass
