"""`self.log`: checks a call's arguments, and hands its value to the present `Results`."""

from __future__ import annotations

import functools
from typing import Any

import torch

from xltrain import ConfigError
from xltrain._compat import lightning as compat
from xltrain.lightning.metrics import Entry, batch_size, reduction_name


class Log:
    """Stands in for `module.log`, which costs as much as a small step. Copies of the module get Lightning's back."""

    def __init__(self, module: Any, trainer: Any) -> None:
        self._module, self._trainer = module, trainer

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (type(self._module).log, self._module)

    def __call__(
        self,
        name: str,
        value: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: Any = "mean",
        enable_graph: bool = False,
        sync_dist: bool = False,
        sync_dist_group: Any = None,
        add_dataloader_idx: bool = True,
        batch_size: Any = None,
        metric_attribute: str | None = None,
        rank_zero_only: bool = False,
    ) -> None:
        module, trainer = self._module, self._trainer
        if compat.trainer_of(module) is not trainer:  # Lightning's own trainer has taken the module over.
            given = {key: each for key, each in locals().items() if key not in ("self", "module", "trainer")}
            type(module).log(module, **given)
            return
        results = trainer.results
        if trainer.barebones or trainer.run is None:
            return
        if results is None:
            compat.logging_levels(trainer.package.__name__, trainer.hook or "setup", on_step, on_epoch)
            return
        loader = trainer.loader_index
        key = trainer.hook, name, loader if add_dataloader_idx else None
        entry = results.entries.get(key)
        if entry is None:
            if enable_graph or sync_dist_group is not None:
                argument = "enable_graph" if enable_graph else "sync_dist_group"
                raise ConfigError(f"xltrain doesn't serve self.log({name!r}, {argument}=...). Leave it out.")
            on_step, on_epoch = compat.logging_levels(trainer.package.__name__, trainer.hook, on_step, on_epoch)
            if not (on_step or on_epoch):
                raise ConfigError(f"self.log({name!r}) has neither on_step nor on_epoch, so it logs nothing. Set one.")
            entry = results.entries[key] = Entry(
                name,
                on_step,
                on_epoch,
                reduction_name(reduce_fx),
                logger=logger is not False,
                prog_bar=prog_bar,
                sync_dist=sync_dist and not rank_zero_only,
                in_batch=trainer.batch is not None,
                loader=loader,
                suffix=f"/dataloader_idx_{loader}" if add_dataloader_idx and loader is not None else "",
                metric=self._metric_name(name, value) if isinstance(value, torch.nn.Module) else None,
            )
        elif entry.loader != loader:
            raise ConfigError(
                f"Several loaders log {name!r} with add_dataloader_idx=False. Give each a name of its own."
            )
        elif (
            on_step not in (None, entry.on_step)
            or on_epoch not in (None, entry.on_epoch)
            or (reduce_fx != entry.reduction and reduction_name(reduce_fx) != entry.reduction)
        ):
            raise ConfigError(
                f"{trainer.hook} logs {name!r} with another on_step, on_epoch or reduce_fx than before. Use two names."
            )
        weight = 1
        if entry.on_epoch and entry.reduction == "mean" and entry.metric is None:
            weight = self._batch_size(name) if batch_size is None else batch_size
        results.add(entry, value, weight)

    def _batch_size(self, name: str) -> int:
        batch = self._trainer.batch
        size = 1 if batch is None else batch_size(batch)
        if size is None:
            raise ConfigError(f"self.log({name!r}) finds no tensor in the batch to tell its size. Pass batch_size=.")
        return size

    def _metric_name(self, name: str, metric: torch.nn.Module) -> str:
        for attribute, each in self._module.named_modules():
            if each is metric:
                return attribute  # type: ignore[no-any-return]
        raise ConfigError(
            f"The metric logged as {name!r} is no part of the module. Assign it to an attribute in __init__."
        )
