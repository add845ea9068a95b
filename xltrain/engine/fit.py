"""`Engine.fit`: builds the parts of a training run, starts them, and sums the run up however it ends.

Each part registers its state as it is built, and in a run that resumes, gets it back then and there.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import os
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from xltrain._services import EpochProgress
from xltrain._utils import random_state, serialization
from xltrain._utils.console import counted, first_few
from xltrain._utils.parameters import MasterWeights
from xltrain._utils.weight_names import match_names
from xltrain.checkpoint.disk_space import check_disk_space, checkpoint_size
from xltrain.checkpoint.formats import peek_checkpoint
from xltrain.checkpoint.shard_writer import ShardWriter, open_shard_writer, sharded_snapshot
from xltrain.checkpoint.state import RunState
from xltrain.checkpoint.weights import mark_as_fitted, weights_to_load
from xltrain.data.feed import closing
from xltrain.data.spec import Data
from xltrain.distributed.activation_checkpoint import activation_checkpointing
from xltrain.distributed.strategy import LossScaler
from xltrain.engine.context import Basics, Setup, no_version, opened, status_after
from xltrain.engine.controller import Budget, Controller, ValidationTiming
from xltrain.engine.hooks import check_methods
from xltrain.engine.loop import Loop
from xltrain.engine.model import ModelSummary, TrainingFlags, WeightViews
from xltrain.engine.optim import Modes, Schedules, params_of, phases_of
from xltrain.engine.plan import make_plan, tokens_per_step, training_feed
from xltrain.engine.saving import Saver
from xltrain.engine.step import FiniteGuard, TrainStep, build_updates
from xltrain.engine.throughput import Throughput
from xltrain.engine.validation_data import MetricsByStep
from xltrain.epochs import Length
from xltrain.errors import CheckpointError, ConfigError, Interrupted
from xltrain.storage.records import Result, read_summary, write_summary
from xltrain.storage.run_folder import CheckpointFolder, RunFolder, stored_path
from xltrain.task import Task

Source = str | os.PathLike[str] | None

_COMPARED_SETTINGS = (
    "seed",
    "accumulate_grad_batches",
    "precision",
    "matmul_precision",
    "gradient_clip_val",
    "limit_train_batches",
    "limit_val_batches",
)


def fit(
    setup: Setup,
    task: Task,
    train: Data,
    val: dict[str | None, Data],
    resume: Source,
    init: Source,
    init_skip: list[str],
) -> Result:
    with opened(setup, task, "train", writes=True) as basics:
        return _Fit(setup, basics, train, val, init_skip).run(resume, init)


class _Fit:
    """One call of `Engine.fit`."""

    def __init__(
        self, setup: Setup, basics: Basics, train: Data, val: dict[str | None, Data], init_skip: list[str]
    ) -> None:
        self._init_skip = init_skip
        settings, run = setup.settings, basics.run
        self._setup, self._basics, self._settings, self._run = setup, basics, settings, run
        self._feed = training_feed(train, settings, basics.new_feed)
        self._evaluator = basics.evaluator("val", val, settings.limit_val_batches)
        self._feed.held_out = self._evaluator.feeds.values()
        self._controller = Controller(self._feed)
        self._budget = Budget(settings, self._controller, run.rank, basics.flags)
        run.validates = bool(self._evaluator.feeds)
        run.default_monitor = self._evaluator.first_loss(())
        self._timing = ValidationTiming(settings.val_check_interval, run.validates, run.rank, basics.flags)
        skipping, scaled = settings.nonfinite == "skip", settings.precision == "fp16"
        self._finite = FiniteGuard(skipping, scaled, basics.accel, basics.console.warn)
        self._started = False
        self._shard_writer: ShardWriter | None = None
        self._reason = self._origin = ""
        self._earlier_summary: dict[str, Any] = {}
        self._earlier_warnings: dict[str, str] = {}
        self._metric_steps: dict[str, int] = {}

    def run(self, resume: Source, init: Source) -> Result:
        basics = self._basics
        basics.guard.before_exit, basics.services.epoch_progress = self._sum_up, self._epoch_progress
        basics.services.data_version = self._evaluator.data.version
        basics.services.revalidated = self._evaluator.data.revalidated
        try:
            with contextlib.ExitStack() as held, basics.ending(), closing(self._evaluator), closing(self._feed):
                self._train(resume, init, held)
        except BaseException as error:
            self._sum_up(error)
            raise
        finally:
            # The task keeps its `run`, which must not keep the data alive.
            basics.guard.before_exit, basics.services.epoch_progress = None, EpochProgress
            basics.services.data_version = basics.services.revalidated = no_version
        result = self._sum_up(None)
        if self._settings.remote is not None:
            basics.comm.on_rank_zero(lambda: self._upload_completed(result))
        return result

    def _train(self, resume: Source, init: Source, held: contextlib.ExitStack) -> None:
        basics, run = self._basics, self._run
        processes = counted(run.world_size, "process")
        run.say(f"device: {basics.accel.describe()}; {processes}; {self._settings.precision}")
        check_methods(run.task, self._setup.callbacks, run)
        # All that can refuse the run comes first, and leaves its folder as it is.
        toggles = TrainingFlags(run.task)
        basics.comm.on_rank_zero(basics.remote.check)
        self._master_weights = MasterWeights(run.task, self._settings.precision, run.say)
        state = self._place_weights(resume, init)
        self._master_weights.note_frozen()
        self._save_memory(held)
        self._find_position(state)
        self._make_plan(state)
        loop = self._build_loop(state, toggles)
        with contextlib.closing(loop.stepper), self._master_weights.explaining():
            self._look_over(loop)
            self._open_record(expected_to_resume=resume is not None)
            basics.record.log_training = loop.log
            loop.was_validated = self._earlier_summary.get("metric_steps", {}).get("val") == run.step
            self._start_callbacks(state)
            self._check_disk_space()
            self._begin_uploads(quietly=resume is not None and run.resumed_from is None)
            if run.resumed_from is None:
                self._check_before_training()
            loop.schedules.check_modes()
            basics.activity.doing, basics.guard.deferring = "training", True
            loop.train()
            self._finish(loop.first_step)

    def _place_weights(self, resume: Source, init: Source) -> RunState:
        strategy, resumed = self._basics.strategy, self._basics.fetch("resume", resume)
        state = RunState(self._basics.comm, resumed)
        strategy.to_device()
        source = resumed or self._basics.fetch("init", init)
        skip = [] if resumed else self._init_skip
        if source is None or skip:
            strategy.broadcast_weights()
        if source is not None:
            chosen = weights_to_load(source, strategy.weights.state_dict(), skip)
            strategy.weights.load(chosen.weights, source.origin)
            self._run.loaded_weights = chosen.replaced
            if skip:
                self._run.say(
                    f"init: {source.origin}, but for {first_few(chosen.skipped, 20) or 'weights it alone has'}"
                )
        if resumed is not None:
            self._run.resumed_from, self._origin = resumed.path, resumed.origin
            strategy.weights.assign(state.resumed_value("trained_weights") or {})
            strategy.weights.assign(state.resumed_rank_value("buffers") or {})
            strategy.batches_trained = state.resumed_rank_value("batches_trained") or 0
        state.register_per_process("buffers", strategy.local_buffers)
        state.register_per_process("batches_trained", lambda: strategy.batches_trained)
        return state

    def _save_memory(self, held: contextlib.ExitStack) -> None:
        """Set up what `parallel=fsdp` and `recompute` need for as long as the fit lasts."""
        basics, run, fsdp = self._basics, self._run, self._setup.fsdp
        if fsdp is not None:
            run.say(basics.strategy.describe())
            new_line = functools.partial(self._setup.launch.new_communicator, lambda: "saving a checkpoint")
            self._shard_writer = held.enter_context(
                open_shard_writer(run.run_dir, self._settings.remote, basics.comm, new_line)
            )
        if self._settings.recompute:
            blocks = held.enter_context(activation_checkpointing(run.task, fsdp, basics.accel.recomputed))
            run.say(f"recompute: {counted(blocks, 'block')}")

    def _find_position(self, state: RunState) -> None:
        feed, latest = self._feed, self._basics.record.latest
        state.register("position", self._controller)
        state.register_attribute("step", self._run, "step")
        state.register_attribute("epoch", self._run, "epoch")
        state.register_value("seconds", self._budget.seconds, self._budget.add_earlier)
        state.register_value("metrics", lambda: latest, latest.update)
        state.register_per_process("data", feed.state_dict, feed.load_rank_states)
        state.register_attribute("validated_at", self._timing, "done_at")
        state.register("validation", self._evaluator)
        state.register("validation_data", self._evaluator.data)
        if self._run.resumed_from is not None:
            self._evaluator.data.load_state_dict(self._basics.comm.on_rank_zero(self._validation_data_of_best))
            self._evaluator.data.expect(latest)
            self._evaluator.data.revalidate = self._revalidate
        state.register_attribute("directions", self._basics.record.directions, "declared")
        self._evaluator.checks_data = any(
            self._basics.comm.all_gather(bool(self._run.run_dir or self._run.resumed_from))
        )
        self._run.default_monitor = self._evaluator.first_loss(latest)
        if self._run.step and state.resumed_value("tokens") is None:
            self._go_on_without_earlier_tokens()
        state.register_value("tokens", self._tokens, functools.partial(setattr, self._controller, "tokens"))

    def _validation_data_of_best(self) -> dict[str, Any]:
        """The best checkpoint may be from a validation that came after the one that the run resumes from was saved."""
        assert self._run.resumed_from is not None
        best = CheckpointFolder(self._run.resumed_from.parent).best
        is_later = (peek_checkpoint(best, "step") or 0) >= self._run.step
        return (is_later and peek_checkpoint(best, "validation_data")) or {}

    def _revalidate(self, loader: str) -> tuple[MetricsByStep, MetricsByStep]:
        """The best checkpoints' metrics as they were saved, and as one loader gives them now."""
        basics, weights = self._basics, self._basics.strategy.weights
        saved, now = {}, {}
        for step, path in basics.comm.on_rank_zero(self._best_checkpoints).items():
            checkpoint = basics.fetch("checkpoint", path)
            assert checkpoint is not None
            own = weights.state_dict()
            theirs = match_names(weights_to_load(checkpoint, own).weights, own)
            swapped = {name: theirs[name] for name in own if isinstance(own[name], Tensor)}
            with self._evaluator.evaluating(), weights.swapped(swapped):
                saved[step], now[step] = checkpoint.state["metrics"], self._evaluator.run_aside(loader)
        basics.resolver.discard_downloads()
        basics.captures.expect_changes()
        return saved, now

    def _best_checkpoints(self) -> dict[int, Path]:
        assert self._run.resumed_from is not None
        folder = CheckpointFolder(self._run.resumed_from.parent)
        if self._run.run_dir is not None:
            folder = RunFolder(self._run.run_dir).checkpoints
        return {
            peek_checkpoint(path, "step"): path
            for path in [*folder.top(), folder.best]
            if peek_checkpoint(path, "best")
        }

    def _go_on_without_earlier_tokens(self) -> None:
        if self._settings.max_tokens is None:
            self._feed.count_tokens = None
        else:
            self._run.warn("The checkpoint has no count of tokens, so max_tokens counts from this step on.", "tokens")

    def _tokens(self) -> int | None:
        return None if self._feed.count_tokens is None else self._controller.tokens

    def _make_plan(self, state: RunState) -> None:
        run, settings, controller = self._run, self._settings, self._controller
        if settings.limit_train_batches == 0:
            run.total_steps = 0
            state.register_value("plan", lambda: None)
            return
        console, earlier = self._basics.console, state.resumed_value("plan")
        plan = make_plan(self._feed, self._setup.policy, settings, run.world_size, console, earlier)
        controller.policy = plan.policy
        step_tokens = tokens_per_step(self._feed, settings, run.world_size)
        run.total_steps = plan.total_steps = plan.total_steps or controller.total_steps(plan.epoch_steps, step_tokens)
        state.register_value("plan", plan.state_dict)
        self._timing.plan(run.total_steps, plan.stated_steps, plan.no_length)
        if isinstance(settings.limit_val_batches, float):
            with self._feed.ignoring_changes():
                for feed in self._evaluator.feeds.values():
                    feed.measure(exactly=False)

    def _build_loop(self, state: RunState, toggles: TrainingFlags) -> Loop:
        basics, run = self._basics, self._run
        stepper, schedules, modes = self._build_step(state, toggles)
        views = WeightViews(basics.strategy, modes, basics.hooks.evaluation_weights)
        state.register_value("model", views.model)
        state.register_value("trained_weights", views.trained_weights)
        state.register_value("evaluation_weights", views.evaluation_weights)
        state.register("optimizers", schedules)
        state.register_value("settings", self._compared_settings, self._warn_of_changes)
        saver = Saver(
            functools.partial(self._copy_state, state),
            basics.trackers.flush,
            run=run,
            hooks=basics.hooks,
            comm=basics.comm,
            flags=basics.flags,
            activity=basics.activity,
            shard_writer=self._shard_writer,
        )
        return Loop(
            run=run,
            first_step=run.step,
            log_every=self._settings.log_every_n_steps,
            feed=self._feed,
            controller=self._controller,
            budget=self._budget,
            stepper=stepper,
            schedules=schedules,
            finite=self._finite,
            evaluator=self._evaluator,
            timing=self._timing,
            views=views,
            saver=saver,
            hooks=basics.hooks,
            record=basics.record,
            tracker=basics.trackers,
            captures=basics.captures,
            master_weights=self._master_weights,
            throughput=Throughput(self._feed, basics.console.warn),
            comm=basics.comm,
            flags=basics.flags,
            activity=basics.activity,
        )

    def _build_step(self, state: RunState, toggles: TrainingFlags) -> tuple[TrainStep, Schedules, Modes]:
        basics, run, strategy = self._basics, self._run, self._basics.strategy
        phases = phases_of(run.task, self._setup.optimizer)
        run.optimizers.extend(dict.fromkeys(phase.optimizer for phase in phases))
        figures, scaling = basics.record.new_figures(), None
        if self._settings.precision == "fp16":
            scaling = LossScaler(run.device, basics.comm)
            state.register("scaling", scaling)
        updates = build_updates(
            run.task,
            phases,
            settings=self._settings,
            accel=basics.accel,
            strategy=strategy,
            figures=figures,
            scaling=scaling,
            before_update=basics.hooks.caller("on_before_update"),
        )
        schedules = Schedules(phases, self._setup.schedule, run, strategy)
        modes = Modes(run.optimizers, basics.accel.flush)
        modes.train()  # Before their state is loaded, so that the switch moves no weight.
        stepper = TrainStep(
            updates,
            figures=figures,
            names=basics.record.names,
            schedules=schedules,
            modes=modes,
            finite=self._finite,
            after_update=basics.hooks.caller("on_update"),
            strategy=strategy,
            accel=basics.accel,
            capture=basics.captures.for_training([phase.step for phase in phases], basics.hooks),
        )
        stepper.has_trained = any(name in basics.record.latest for name in stepper.loss_names)
        state.register("toggled", toggles)
        state.register_attribute("skipped_steps", self._finite, "skipped")
        state.register_value("one_program", lambda: basics.accel.one_program)
        # Under one program, every process holds the figures of all.
        distinct = slice(1) if state.resumed_value("one_program") else slice(None)
        tally, notes = stepper.tally, basics.record.notes
        state.register_per_process(
            "tally", tally.state_dict, lambda states: tally.load_share(states[distinct], strategy.step_comm)
        )
        state.register_per_process("notes", notes.state_dict, lambda states: notes.load_share(states, basics.comm))
        return stepper, schedules, modes

    def _compared_settings(self) -> dict[str, Any]:
        settings = {name: getattr(self._settings, name) for name in _COMPARED_SETTINGS}
        return {**settings, "epoch": repr(self._controller.policy)}

    def _warn_of_changes(self, before: dict[str, Any]) -> None:
        now = {name: value for name, value in self._compared_settings().items() if name in before}
        changes = [
            f"{name} was {before.get(name)} and is now {now[name]}" for name in now if now[name] != before.get(name)
        ]
        if changes:
            self._run.warn(f"The resumed run will differ from an unbroken one: {'; '.join(changes)}.", "settings")

    def _look_over(self, loop: Loop) -> None:
        run = self._run
        for name, part in self._basics.strategy.weights.local_items():
            self._finite.exempt({name: part})
        trained = {id(param) for each in run.optimizers for param in params_of(each) if param.requires_grad}
        names = _in_eval_mode(run.task, type(run.task).__name__, trained)
        if names:
            run.warn(
                f"All of {first_few(names)} is in eval() mode, and stays so: dropout is off and BatchNorm is frozen. "
                "Pretrained models often load that way. If that isn't meant, call .train() where you build it.",
                "eval mode",
            )
        if loop.schedules.at("eval") and not run.validates and self._settings.limit_val_batches != 0:
            raise ConfigError(
                "The schedule advances after validations, and this run has none, so the learning rate would never "
                "change. Pass validation data, or use another schedule."
            )

    def _open_record(self, expected_to_resume: bool) -> None:
        """Carry the folder's record on, or move an earlier run's out of the way."""
        basics, run, folder = self._basics, self._run, self._basics.folder
        earlier = None
        if run.resumed_from is not None:
            run.say(f"resume: {self._origin}, at step {run.step:,}")
            if folder is None:
                earlier = RunFolder.around(run.resumed_from)
            elif folder.checkpoints.holds(run.resumed_from):
                earlier = folder
        if folder is not None:
            if earlier is folder:
                self._earlier_summary = read_summary(folder.path) or {}
                basics.record.rewind(run.step)
            else:
                self._archive(folder, quietly=expected_to_resume and run.resumed_from is None)
            # If this run is killed, an earlier summary must not speak for it.
            folder.summary.unlink(missing_ok=True)
        self._started = True
        basics.trackers.start_all(earlier, folder)
        if self._setup.tracked_config is not None:
            basics.trackers.log_config(self._setup.tracked_config)
        summary = ModelSummary(run.task, run.optimizers)
        run.say(summary.line())
        if basics.trackers.members:
            basics.trackers.log_text("model_summary", summary.table(), run.step)

    def _archive(self, folder: RunFolder, quietly: bool) -> None:
        archive = folder.archive_results()
        if archive is not None and not quietly:
            self._run.warn(
                f"{folder.path} held an earlier run, whose results are now in {archive}. To carry a run on instead, "
                'use resume="auto".',
                "folder",
            )

    def _start_callbacks(self, state: RunState) -> None:
        basics, run, hooks = self._basics, self._run, self._basics.hooks
        basics.generators.seed()
        hooks.call("on_start")
        mark_as_fitted(run.task)
        own = state.resumed_rank_value("callbacks") or {}
        fitted = functools.partial(basics.strategy.weights.reshard_state, current_state=hooks.state_dict)
        state.register_value("callbacks", hooks.state_dict, lambda shared: hooks.load_state_dict(fitted(shared | own)))
        state.register_per_process("callbacks", lambda: hooks.rank_local_states(basics.comm))
        state.register_value("warnings", self._warnings, self._earlier_warnings.update)
        state.register_per_process("generators", random_state.capture)
        state.register_per_process("device_generators", basics.generators.device_state)
        if run.resumed_from is not None:
            hooks.call("on_resume")
            self._restore_generators(state)
        state.finish_loading()
        basics.accel.flush(adopt=self._held_tensors())
        if run.rank == 0 and run.run_dir is not None and hooks.named("on_save") and self._shard_writer is None:
            basics.accel.expect_snapshots(self._held_tensors)

    def _held_tensors(self) -> list[Tensor]:
        run, hooks = self._run, self._basics.hooks
        states = [value for each in run.optimizers for entry in each.state.values() for value in entry.values()]
        held = [*run.task.parameters(), *run.task.buffers(), *states, *hooks.evaluation_weights().values()]
        return [value for value in held if isinstance(value, Tensor)]

    def _check_disk_space(self) -> None:
        basics, run, run_dir = self._basics, self._run, self._run.run_dir
        size = 0
        if run_dir is not None and basics.hooks.saves_whole_checkpoints():
            size = checkpoint_size(run.task, run.optimizers, basics.hooks.initial_states())
        files = 1 if self._shard_writer is None else run.world_size + 1

        def check() -> None:
            if run_dir is not None and size and not self._budget.reason_to_stop():
                check_disk_space(run_dir, size, files)

        basics.comm.on_rank_zero(check)

    def _begin_uploads(self, quietly: bool) -> None:
        """The folder is in order by now, as the callbacks have taken over what the run resumes from."""
        basics, run, resumed_at = self._basics, self._run, None
        if basics.folder and run.resumed_from and basics.folder.checkpoints.holds(run.resumed_from):
            resumed_at = run.step
        basics.resolver.discard_downloads()
        basics.comm.on_rank_zero(lambda: basics.remote.begin(resumed_at, quietly))

    def _restore_generators(self, state: RunState) -> None:
        """Nothing may draw from them between this and the step."""
        generators, host = self._basics.generators, state.resumed_rank_value("generators")
        generators.seed("resumed", self._run.step)
        # XLA's hosts must draw alike, and other processes must not.
        same_kind = state.resumed_value("one_program") == self._basics.accel.one_program
        if host is not None and (self._run.world_size == 1 or same_kind):
            generators.restore(host, state.resumed_rank_value("device_generators"))

    def _check_before_training(self) -> None:
        basics, batches = self._basics, self._settings.num_sanity_val_steps
        if basics.hooks.named("on_save"):
            serialization.check({"callbacks": basics.hooks.initial_states()})
        basics.flags.sync()
        if batches and self._run.validates and not self._budget.reason_to_stop():
            with self._feed.ignoring_changes(), self._evaluator.evaluating():
                self._evaluator.try_out(batches)

    def _copy_state(self, state: RunState) -> dict[str, Any]:
        accel = self._basics.accel
        self._basics.captures.check()
        self._finite.check()
        if self._shard_writer is not None:
            pieces = state.collect(
                accel.to_host, everywhere=True, shared_to_host=self._basics.strategy.weights.snapshot
            )
            check = functools.partial(self._finite.check_weights, self._run.step)
            return sharded_snapshot(pieces, self._shard_writer, self._basics.comm, check)
        # All of XLA's hosts take part in fetching a tensor.
        copy = state.collect(accel.snapshot, everywhere=accel.one_program)
        self._basics.comm.on_rank_zero(lambda: self._finite.check_weights(self._run.step, copy["model"]))
        return copy

    def _epoch_progress(self) -> EpochProgress:
        epoch, expected = self._controller.latest, self._controller.expected_steps(self._feed.length.last_pass)
        return EpochProgress(epoch.steps, epoch.samples, expected, epoch.ended_by)

    def _warnings(self) -> dict[str, str]:
        return self._earlier_warnings | self._basics.console.warnings

    def _finish(self, first_step: int) -> None:
        basics, run, feed = self._basics, self._run, self._feed
        feed.check_sharding()
        if isinstance(self._controller.policy, Length):
            feed.length.warn_if_longer(feed.batches)
        self._reason = self._budget.reason_to_stop() or ""
        if self._reason == "requested":
            self._reason = next(filter(None, basics.comm.all_gather(basics.services.stop_reason)), self._reason)
        if run.resumed_from is not None and run.step == first_step:
            run.say(f"resume: the run had ended ({self._reason}) after {counted(run.step, 'step')}")
            if self._earlier_summary.get("steps") == run.step:
                self._take_over_earlier_metrics()
        report = basics.accel.report()
        if report.line is not None:
            run.say(report.line)
        if report.compile_report is not None:
            text = json.dumps({"compiles": report.compiles, "compile_report": report.compile_report}, indent=1)
            basics.trackers.log_text("compile_report", f"```\n{text}\n```", run.step)
        if basics.captures.describe():
            run.say(basics.captures.describe())
            basics.trackers.log_text("capture", f"```\n{basics.captures.describe()}\n```", run.step)
        basics.share_warnings()

    def _take_over_earlier_metrics(self) -> None:
        """The checkpoint of a run that has ended lacks its closing log, its closing validation and its test."""
        earlier, latest = self._earlier_summary, self._basics.record.latest
        self._metric_steps = dict(earlier.get("metric_steps", {}))
        validated_anew = self._timing.done_at == self._run.step != self._metric_steps.get("val")
        fresh = {name: value for name, value in latest.items() if validated_anew and name.startswith("val/")}
        latest.update(earlier.get("metrics", {}) | fresh)

    def _steps_of_metrics(self) -> dict[str, int]:
        steps = [step for step in (self._timing.done_at, self._metric_steps.get("val")) if step is not None]
        return self._metric_steps | ({"val": max(steps)} if steps else {})

    def _sum_up(self, error: BaseException | None) -> Result:
        basics, folder, status = self._basics, self._basics.folder, status_after(error)
        report = basics.accel.report()
        result = Result(
            status=status,
            reason=_reason_for(error) or self._reason,
            steps=self._run.step,
            seconds=round(self._budget.seconds(), 3),
            epochs=self._controller.history(),
            metrics=dict(basics.record.latest),
            metric_steps=self._steps_of_metrics(),
            best=self._run.best,
            accel={"kind": basics.accel.kind, "processes": self._run.world_size, "devices": basics.strategy.devices},
            compiles=report.compiles or 0,
            warnings=list(self._warnings().values()),
            skipped_steps=self._finite.skipped,
            compile_report=report.compile_report or {},
            capture=basics.captures.summary(),
            error=str(error) if status == "failed" else None,
        )
        # A request that was refused must not replace the summary of the run that it was about.
        if folder is not None and (self._started or not folder.summary.exists()):
            with basics.record.surviving():
                write_summary(folder.path, result)
        if status == "interrupted" and folder is not None and stored_path(folder.checkpoints.last).exists():
            self._run.say(
                f"{result.reason} stopped the run at step {result.steps:,}; resume={str(folder.path)!r} carries it on"
            )
        basics.trackers.finish(status)
        if folder is not None and error is not None and not basics.remote.upload_last():
            result = dataclasses.replace(result, warnings=list(self._warnings().values()))
            with basics.record.surviving():
                write_summary(folder.path, result)
        return result

    def _upload_completed(self, result: Result) -> None:
        """A run has not completed while its remote copy lacks its end."""
        basics = self._basics
        try:
            basics.remote.upload_last(completed=True)
        except CheckpointError as error:
            assert basics.folder is not None
            failed = dataclasses.replace(result, status="failed", reason=type(error).__name__, error=str(error))
            with basics.record.surviving():
                write_summary(basics.folder.path, failed)
            raise


def _in_eval_mode(module: nn.Module, name: str, trained: set[int], is_task: bool = True) -> list[str]:
    """The largest parts whose trained layers are all in eval mode. One layer, such as a BatchNorm, is so by intent."""
    layers = [each for each in module.modules() if any(id(p) in trained for p in each.parameters(recurse=False))]
    if not layers or (layers == [module] and not is_task):
        return []
    if not any(layer.training for layer in layers):
        return [name] if is_task or not module.training else []
    children = module.named_children()
    return [found for key, child in children for found in _in_eval_mode(child, f"{name}.{key}", trained, False)]


def _reason_for(error: BaseException | None) -> str | None:
    if error is None:
        return None
    if isinstance(error, Interrupted):
        return error.signal.name
    if isinstance(error, KeyboardInterrupt):
        return "SIGINT"
    return type(error).__name__
