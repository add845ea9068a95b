"""Lightning's validation and test loops, as a callback of the engine's."""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch

from xltrain import Callback, Run
from xltrain.lightning.metrics import (
    Results,
    Values,
    without_prefix,
)
from xltrain.lightning.state import TrainerState
from xltrain.lightning.steps import ModuleSteps


class LightningEvaluation(Callback):
    """Calls the hooks of a validation or a test, and logs what they have been given."""

    def __init__(self, trainer: TrainerState, steps: ModuleSteps) -> None:
        self.trainer, self._steps, self._module = trainer, steps, trainer.lightning_module
        self.outputs: list[dict[str, float]] = []
        """The latest evaluation's logged values, for each loader."""
        self._loop = ""
        """`validation` or `test`, between the engine's `on_eval_start` and `on_eval_end`."""
        self._stage_before: Any = None
        self._loader_indices: dict[str | None, int | None] = {}
        self._eval_batches = 0
        self._eval_steps: list[tuple[int, list[Any]]] = []
        """The values with `on_step`, each with the loggers' step. They are read when the evaluation ends."""
        self._eval_counts: Counter[tuple[str, int | None]] = Counter()

    def on_start(self, run: Run) -> None:
        self._loop, self._loader_indices = "", {}

    def on_eval_start(self, run: Run) -> None:
        trainer = self.trainer
        self._loop = loop = "test" if run.stage == "test" else "validation"
        self._stage_before = trainer.state.stage
        if not trainer.sanity_checking:
            trainer.set_stage("test" if loop == "test" else "validate")
        self._loader_indices, self._eval_steps = {}, []
        self._eval_batches = 0
        if trainer.has_stepped:
            trainer.call("on_validation_model_zero_grad")
        self._steps.call_model_eval(loop)
        trainer.results = Results(self._module, run.accel, trainer.values, training=False)
        with torch.no_grad():
            trainer.call(f"on_{loop}_start")
            trainer.call(f"on_{loop}_epoch_start")

    def _next_batch(self, loader: str | None) -> tuple[int, int | None]:
        """The index of the batch that begins, and that of its loader if there are several."""
        if loader not in self._loader_indices:
            self._eval_batches = 0
            self._loader_indices[loader] = len(self._loader_indices)
            if loader is None or loader.isdecimal():
                self._loader_indices[loader] = None if loader is None else int(loader)
        self._eval_batches += 1
        return self._eval_batches - 1, self._loader_indices[loader]

    def evaluation_step(self, batch: Any, run: Run) -> None:
        trainer = self.trainer
        index, loader = self._next_batch(run.loader)
        if self._loop:
            self._steps.evaluate(self._loop, batch, index, loader)
            results = trainer.results
            if results is not None and results.has_new_steps and not trainer.sanity_checking:
                self._eval_steps.append((self._eval_counts[self._loop, loader], results.latest_steps(loader)))
            self._eval_counts[self._loop, loader] += not trainer.sanity_checking
            return
        # The engine's own sanity run, which calls no hooks, and undoes what this does to the module.
        stage, outer = trainer.state.stage, trainer.results
        trainer.set_stage("sanity_check")
        trainer.results = Results(self._module, run.accel, Values(), training=False)
        if index == 0:
            self._module.on_validation_start()
            self._module.on_validation_epoch_start()
        self._steps.call("validation_step", self._steps.transferred(batch, loader or 0), index, loader)
        trainer.state.stage, trainer.results = stage, outer

    def finish_loader(self, run: Run) -> dict[str, float]:
        """Reduce what the loader's batches have logged. Returns it under the names that the engine's tools expect."""
        results = self.trainer.results
        if not self._loop or results is None:
            return {}
        if run.loader not in self._loader_indices:  # This process has had none of its batches.
            self._next_batch(run.loader)
        known = set(results.epoch)
        results.reduce()
        new = [pair for key, pair in results.epoch.items() if key not in known]
        shown = [(entry, value) for entry, value in new if entry.prog_bar or not self.trainer.leads]
        return {without_prefix(entry.name, run.stage): value for entry, value in shown}

    def on_eval_end(self, run: Run, metrics: dict[str, float]) -> None:
        trainer, results, loop = self.trainer, self.trainer.results, self._loop
        assert results is not None
        for step, values in self._eval_steps:
            read = results.publish_steps(values)
            trainer.log_metrics({entry.full_name("step"): value for entry, value in read if entry.logger}, step)
        with torch.no_grad(), trainer.writer.deferring(trainer.leads and trainer.has_stepped):
            trainer.call(f"on_{loop}_epoch_end")
            results.reduce()
            logged = [(entry, value) for entry, value in results.epoch.values() if entry.logger]
            self.outputs = [
                {entry.full_name("epoch"): value for entry, value in logged if entry.loader in (None, loader)}
                for loader in self._loader_indices.values()
            ]
            if not trainer.sanity_checking:
                trainer.has_validated = True
                trainer.log_metrics({entry.full_name("epoch"): value for entry, value in logged})
            if not trainer.leads:
                for entry, value in logged:
                    if entry.full_name("epoch") not in metrics:
                        run.log(entry.full_name("epoch"), value)
                        metrics[entry.full_name("epoch")] = value
            trainer.call(f"on_{loop}_end")
        results.reset()
        self._loop, trainer.results, trainer.state.stage = "", trainer.training_results, self._stage_before

    def predict_step(self, batch: Any, loader: str | None) -> Any:
        return self._steps.evaluate("predict", batch, *self._next_batch(loader))

    def state_dict(self) -> dict[str, Any]:
        return {"batches": dict(self._eval_counts), "has_validated": self.trainer.has_validated}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._eval_counts, self.trainer.has_validated = Counter(state["batches"]), state["has_validated"]
