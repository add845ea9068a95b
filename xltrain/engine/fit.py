"""`Engine.fit`: builds the parts of a training run, runs the loop, and writes the summary however the run ends.

`_Fit._train` lists the steps in order. Each part registers its state with the `RunState` as it is built. In a run that
resumes, that also loads the state, so the order of the registrations matters. Their keys are a stored format.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
from typing import Any, NamedTuple

from torch import Tensor

from xltrain._utils import random_state, serialization
from xltrain._utils.console import counted, first_few
from xltrain._utils.parameters import MasterWeights
from xltrain.checkpoint.shard_writer import ShardWriter, open_shard_writer
from xltrain.checkpoint.state import RunState
from xltrain.checkpoint.weights import mark_as_fitted, weights_to_load
from xltrain.data.feed import closing
from xltrain.data.global_batch import GlobalBatch
from xltrain.data.spec import Data
from xltrain.distributed.activation_checkpoint import activation_checkpointing
from xltrain.distributed.strategy import LossScaler
from xltrain.engine.batch_skip import BatchSkip
from xltrain.engine.context import CheckpointSource, RunContext, status_after
from xltrain.engine.controller import EpochController, ValidationTiming
from xltrain.engine.evaluate import Evaluator
from xltrain.engine.hooks import check_methods, with_rank_local
from xltrain.engine.loop import Loop
from xltrain.engine.model import ModelSummary, TrainingFlags, WeightViews, warn_of_eval_mode
from xltrain.engine.nonfinite import NonFiniteGuard
from xltrain.engine.optim import build_phases
from xltrain.engine.plan import make_plan, tokens_per_step, training_feed
from xltrain.engine.saving import Saver
from xltrain.engine.step import TrainStep
from xltrain.epochs import Length
from xltrain.errors import CheckpointError, ConfigError, Interrupted
from xltrain.storage.records import Result, read_summary, write_summary
from xltrain.storage.run_folder import RunFolder, stored_path

_COMPARED_SETTINGS = (
    "seed",
    "accumulate_grad_batches",
    "precision",
    "matmul_precision",
    "gradient_clip_val",
    "gradient_clip_algorithm",
    "limit_train_batches",
    "limit_val_batches",
)
"""A resumed run warns if one of these has changed."""


def fit(
    context: RunContext,
    train: Data,
    val: dict[str | None, Data],
    resume: CheckpointSource,
    init: CheckpointSource,
    init_skip: list[str],
    init_rename: list[tuple[str, str]],
    skip_batches: int | None,
) -> Result:
    with context.open("train", writes=True):
        return _Fit(context, train, val, skip_batches).run(resume, _Init(init, init_skip, init_rename))


class _Init(NamedTuple):
    """The arguments `init`, `init_skip` and `init_rename`."""

    source: CheckpointSource
    skip: list[str]
    renames: list[tuple[str, str]]


class _Fit:
    """One call of `Engine.fit`."""

    def __init__(self, context: RunContext, train: Data, val: dict[str | None, Data], skip_batches: int | None) -> None:
        settings, run = context.settings, context.run
        self._context, self._settings, self._run = context, settings, run
        self._global_batch = GlobalBatch(settings, context.console)
        self._feed = training_feed(context, train, self._global_batch)
        self._evaluator = Evaluator(context, "val", val)
        self._feed.held_out = self._evaluator.feeds.values()
        self._controller = EpochController(self._feed, settings, run.rank, context.flags)
        self._skip = BatchSkip(context, self._controller, skip_batches)
        run.validates = bool(self._evaluator.feeds)
        run.default_monitor = self._evaluator.first_loss(())
        self._timing = ValidationTiming(settings, run, context.flags)
        self._guard = NonFiniteGuard(context)
        self._saver: Saver | None = None
        self._owns_folder = False
        """False while the run can still be refused, and the folder still holds the earlier run's results."""
        self._stop_reason = self._resumed_origin = ""
        self._earlier_summary: dict[str, Any] = {}
        self._earlier_warnings: dict[str, str] = {}
        self._earlier_metric_steps: dict[str, int] = {}

    def run(self, resume: CheckpointSource, init: _Init) -> Result:
        context = self._context
        context.signal_guard.before_exit = self._before_forced_exit
        context.controller, context.validation_data = self._controller, self._evaluator.data
        try:
            with contextlib.ExitStack() as stack, context.ending(), closing(self._evaluator), closing(self._feed):
                try:
                    self._train(resume, init, stack)
                finally:
                    context.exit_barrier.announce()
        except BaseException as error:
            self._summarize(error)
            raise
        finally:
            # The task keeps its `run`, and with it the context, which must not keep the data alive.
            context.signal_guard.before_exit = context.controller = context.validation_data = None
        result = self._summarize(None)
        if self._settings.remote is not None:
            context.comm.on_rank_zero(lambda: self._upload_completed(result))
        return result

    def _train(self, resume: CheckpointSource, init: _Init, stack: contextlib.ExitStack) -> None:
        context, run, task = self._context, self._run, self._context.task
        processes = counted(run.world_size, "process")
        run.say(f"device: {context.accel.describe()}; {processes}; {self._settings.precision}")
        # Whatever can refuse the run comes before `_open_folder`, so that a refused run leaves its folder as it is.
        check_methods(task, context.callbacks, run)
        training_flags = TrainingFlags(task)
        context.comm.on_rank_zero(context.remote.check)
        master_weights = MasterWeights(task, self._settings.precision, run.say)
        state = self._load_weights(resume, init)
        master_weights.find_frozen_half()
        saver = self._saver = Saver(context, state, self._guard, self._open_shard_writer(stack))
        if self._settings.recompute:
            blocks = stack.enter_context(
                activation_checkpointing(task, context.fsdp, context.accel.recomputed, context.strategy.collectives)
            )
            run.say(f"recompute: {counted(blocks, 'block')}")
        self._register_position(state)
        self._skip.plan(state, resume)
        self._plan(state)
        step = self._build_step(state, training_flags)
        loop = self._build_loop(state, step, saver, master_weights)
        with contextlib.closing(step), master_weights.explaining_dtype_errors():
            self._check_model(step)
            finds_no_checkpoint = resume is not None and run.resumed_from is None
            self._open_folder(quietly=finds_no_checkpoint)
            self._skip.record()
            context.logger.log_training_metrics = loop.log
            loop.was_validated = self._earlier_summary.get("metric_steps", {}).get("val") == run.step
            self._start_callbacks(state)
            saver.check_disk_space(will_train=not self._controller.reason_to_stop())
            self._begin_uploads(quietly=finds_no_checkpoint)
            if run.resumed_from is None:
                self._sanity_check()
            step.optimizers.check_plateau_modes()
            context.activity, context.signal_guard.defers_signals = "training", True
            loop.train()
            self._finish(loop.first_step)

    def _load_weights(self, resume: CheckpointSource, init: _Init) -> RunState:
        """Move the task to the device, and give it the weights of `resume`, of `init`, or else of rank 0."""
        context, run, strategy = self._context, self._run, self._context.strategy
        resumed = context.read_checkpoint("resume", resume)
        state = RunState(context.comm, resumed, context.mesh.tensor)
        strategy.to_device()
        source = resumed or context.read_checkpoint("init", init.source)
        skip, renames = ([], []) if resumed else (init.skip, init.renames)
        if source is None or skip:
            strategy.broadcast_weights()
        if source is not None:
            chosen = weights_to_load(source, strategy.weights.state_dict(), skip, renames)
            strategy.weights.load(chosen.weights, source.origin)
            run.loaded_weights = chosen.replaced
            if skip:
                run.say(f"init: {source.origin}, but for {first_few(chosen.skipped, 20) or 'weights it alone has'}")
        if resumed is not None:
            run.resumed_from, self._resumed_origin = resumed.path, resumed.origin
            strategy.weights.assign(state.resumed_value("trained_weights") or {})
            strategy.weights.assign(state.resumed_rank_value("buffers") or {})
            strategy.batches_trained = state.resumed_rank_value("batches_trained") or 0
        state.register_per_process("buffers", strategy.local_buffers)
        state.register_per_process("batches_trained", lambda: strategy.batches_trained)
        return state

    def _open_shard_writer(self, stack: contextlib.ExitStack) -> ShardWriter | None:
        """Under FSDP, each process writes its own shards of a checkpoint."""
        context = self._context
        if context.fsdp is None:
            return None
        self._run.say(context.strategy.describe())
        new_comm = functools.partial(context.launch.new_communicator, lambda: "saving a checkpoint")
        return stack.enter_context(open_shard_writer(context.run_dir, self._settings.remote, context.comm, new_comm))

    def _register_position(self, state: RunState) -> None:
        """Register how far the run has come: its counters, its metrics and its position in the data."""
        run, feed, controller, evaluator = self._run, self._feed, self._controller, self._evaluator
        logger = self._context.logger
        state.register("position", controller)
        state.register_attribute("step", run, "step")
        state.register_attribute("epoch", run, "epoch")
        state.register_value("seconds", controller.seconds, controller.add_earlier_seconds)
        state.register_value("metrics", lambda: logger.latest, logger.latest.update)
        state.register_per_process("data", feed.state_dict, feed.load_rank_states)
        state.register("global_batch", self._global_batch)
        if run.resumed_from is not None and state.resumed_value("global_batch") is None:
            settings, processes = state.resumed_value("settings"), state.resumed_value("processes")
            self._global_batch.load_earlier_release(settings, processes, controller.history())
        state.register_attribute("validated_at", self._timing, "done_at")
        state.register("validation", evaluator)
        state.register("validation_data", evaluator.data)
        if run.resumed_from is not None:
            evaluator.resume(run.resumed_from)
        state.register_per_process("gathered", lambda: self._context.has_gathered, self._resume_gathering)
        state.register_attribute("directions", logger, "declared_directions")
        evaluator.fingerprints_data = any(self._context.comm.all_gather(bool(run.run_dir or run.resumed_from)))
        run.default_monitor = evaluator.first_loss(logger.latest)
        if run.step and state.resumed_value("tokens") is None:
            if self._settings.max_tokens is None:
                feed.count_tokens = None  # A count that began in mid-run would be wrong.
            else:
                run.warn("The checkpoint has no count of tokens, so max_tokens counts from this step on.", "tokens")
        state.register_value(
            "tokens",
            lambda: None if feed.count_tokens is None else controller.tokens,
            functools.partial(setattr, controller, "tokens"),
        )

    def _resume_gathering(self, by_rank: list[bool | None]) -> None:
        """What a task computes from `run.gather` depends on the number of processes."""
        self._context.has_gathered = self._global_batch.saved_run_gathered = any(by_rank)
        if any(by_rank) and len(by_rank) != self._run.data_world_size:
            self._evaluator.data.distrust_metrics()

    def _plan(self, state: RunState) -> None:
        """Choose the epoch policy, and compute `run.total_steps`."""
        context, run, controller = self._context, self._run, self._controller
        if self._settings.limit_train_batches == 0:
            run.total_steps = 0
            state.register_value("plan", lambda: None)
            return
        plan = make_plan(context, self._feed, state.resumed_value("plan"))
        controller.policy = plan.policy
        if controller.batches_to_skip and self._settings.max_epochs is not None:
            plan.total_steps = None  # The epochs are shorter now.
        step_tokens = tokens_per_step(self._feed)
        run.total_steps = plan.total_steps = plan.total_steps or controller.total_steps(plan.epoch_steps, step_tokens)
        state.register_value("plan", plan.state_dict)
        self._timing.plan(run.total_steps, plan.stated_steps, plan.why_no_length)
        if isinstance(self._settings.limit_val_batches, float):
            with self._feed.ignoring_changes():
                for feed in self._evaluator.feeds.values():
                    feed.measure(exactly=False)

    def _build_step(self, state: RunState, training_flags: TrainingFlags) -> TrainStep:
        context = self._context
        phases = build_phases(context.task, context.optimizer)
        self._run.optimizers.extend(dict.fromkeys(each for phase in phases for each in phase.optimizers))
        scaler = None
        if self._settings.precision == "fp16":
            scaler = LossScaler(self._run.device, context.comm)
            state.register("scaling", scaler)
        step = TrainStep(context, phases, self._guard, scaler)
        state.register("toggled", training_flags)
        state.register_attribute("skipped_steps", self._guard, "skipped")
        state.register_value("one_program", lambda: context.accel.one_program)
        # Under XLA's SPMD, every process has accumulated the metrics of all, so only one saved state may count.
        distinct = slice(1) if state.resumed_value("one_program") else slice(None)
        # The keys stand for the training metrics since the last log, and the values given to `run.log`.
        metrics, logged, step_comm = step.metrics, context.logger.logged_values, context.strategy.step_comm
        state.register_per_process(
            "tally", metrics.state_dict, lambda states: metrics.load_rank_states(states[distinct], step_comm)
        )
        state.register_per_process(
            "notes", logged.state_dict, lambda states: logged.load_rank_states(states, context.mesh.metrics)
        )
        return step

    def _build_loop(self, state: RunState, step: TrainStep, saver: Saver, master_weights: MasterWeights) -> Loop:
        views = WeightViews(self._context.strategy, step.modes, self._context.hooks)
        state.register_value("model", views.model)
        state.register_value("trained_weights", views.trained_weights)
        state.register_value("evaluation_weights", views.evaluation_weights)
        state.register("optimizers", step.optimizers)
        state.register_value("settings", self._compared_settings, self._warn_of_changed_settings)
        return Loop(
            self._context,
            controller=self._controller,
            step=step,
            guard=self._guard,
            evaluator=self._evaluator,
            timing=self._timing,
            views=views,
            saver=saver,
            master_weights=master_weights,
        )

    def _compared_settings(self) -> dict[str, Any]:
        settings = {name: getattr(self._settings, name) for name in _COMPARED_SETTINGS}
        return {**settings, "epoch": repr(self._controller.policy)}

    def _warn_of_changed_settings(self, before: dict[str, Any]) -> None:
        now = {name: value for name, value in self._compared_settings().items() if name in before}
        now.pop("accumulate_grad_batches", None)  # `GlobalBatch` warns if it has come to another global batch.
        changes = [f"{name} was {before[name]} and is now {now[name]}" for name in now if now[name] != before[name]]
        if changes:
            self._run.warn(f"The resumed run will differ from an unbroken one: {'; '.join(changes)}.", "settings")

    def _check_model(self, step: TrainStep) -> None:
        for name, part in self._context.strategy.weights.local_items():
            self._guard.allow_infinities(name, part)
        warn_of_eval_mode(self._run)
        if (
            step.optimizers.scheduled_every("eval")
            and not self._run.validates
            and self._settings.limit_val_batches != 0
        ):
            raise ConfigError(
                "The schedule advances after validations, and this run has none, so the learning rate would never "
                "change. Pass validation data, or use another schedule."
            )

    def _open_folder(self, quietly: bool) -> None:
        """Continue the folder's logs, or archive those of an earlier run. Then start the trackers."""
        context, run, folder = self._context, self._run, self._context.folder
        earlier = None
        if run.resumed_from is not None:
            run.say(f"resume: {self._resumed_origin}, at step {run.step:,}")
            if folder is None:
                earlier = RunFolder.around(run.resumed_from)
            elif folder.checkpoints.holds(run.resumed_from):
                earlier = folder
        if folder is not None:
            if earlier is folder:
                self._earlier_summary = read_summary(folder.path) or {}
                context.logger.rewind(run.step)
            elif (archive := folder.archive_results()) is not None and not quietly:
                run.warn(
                    f"{folder.path} held an earlier run, whose results are now in {archive}. To carry a run on "
                    'instead, use resume="auto".',
                    "folder",
                )
            # If this run is killed, an earlier summary must not be taken for its own.
            folder.summary.unlink(missing_ok=True)
        self._owns_folder = True
        context.tracker.start_all(earlier, folder)
        if context.tracked_config is not None:
            context.tracker.log_config(context.tracked_config)
        summary = ModelSummary(run.task, run.optimizers)
        run.say(summary.line())
        if context.tracker.members:
            context.tracker.log_text("model_summary", summary.table(), run.step)

    def _start_callbacks(self, state: RunState) -> None:
        """Call `on_start`, and load what is left of a resumed run's state: the callbacks' and the RNGs'."""
        context, run, hooks = self._context, self._run, self._context.hooks
        context.rng.seed()
        hooks.call("on_start")
        mark_as_fitted(run.task)
        local_by_rank: list[dict[str, Any]] = []

        def load(saved: dict[str, Any]) -> None:
            if len(local_by_rank) == run.data_world_size:
                saved = with_rank_local(saved, state.resumed_rank_value("callbacks") or {})
            elif local_by_rank:
                saved = hooks.merged_states(saved, [local or {} for local in local_by_rank])
            hooks.load_state_dict(context.strategy.weights.reshard_state(saved, current_state=hooks.state_dict))

        state.register_per_process("callbacks", lambda: hooks.rank_local_states(context.comm), local_by_rank.extend)
        state.register_value("callbacks", hooks.state_dict, load)
        state.register_value("warnings", self._warnings, self._earlier_warnings.update)
        state.register_per_process("generators", random_state.capture)
        state.register_per_process("device_generators", context.rng.device_state)
        if run.resumed_from is not None:
            hooks.call("on_resume")
            self._restore_rng(state)
        state.finish_loading()
        context.accel.flush(adopt=self._state_tensors())
        if run.rank == 0 and run.run_dir is not None and hooks.named("on_save") and context.fsdp is None:
            context.accel.expect_snapshots(self._state_tensors)

    def _state_tensors(self) -> list[Tensor]:
        """The tensors that live from step to step, and that a checkpoint copies."""
        run, hooks = self._run, self._context.hooks
        states = [value for each in run.optimizers for entry in each.state.values() for value in entry.values()]
        values = [*run.task.parameters(), *run.task.buffers(), *states, *hooks.evaluation_weights().values()]
        return [value for value in values if isinstance(value, Tensor)]

    def _restore_rng(self, state: RunState) -> None:
        """Nothing may draw a random number between this and the first step."""
        rng, host = self._context.rng, state.resumed_rank_value("generators")
        rng.seed("resumed", self._run.step)
        # XLA's hosts must draw the same numbers, and other processes must not, so neither can use the other's state.
        same_kind = state.resumed_value("one_program") == self._context.accel.one_program
        if host is not None and (self._run.data_world_size == 1 or same_kind):
            rng.restore(host, state.resumed_rank_value("device_generators"))

    def _begin_uploads(self, quietly: bool) -> None:
        """Call after `on_start`, by which the callbacks have copied what they need of a downloaded checkpoint."""
        context, run, resumed_at = self._context, self._run, None
        if context.folder and run.resumed_from and context.folder.checkpoints.holds(run.resumed_from):
            resumed_at = run.step
        context.resolver.discard_downloads()
        context.comm.on_rank_zero(lambda: context.remote.begin(resumed_at, quietly))

    def _sanity_check(self) -> None:
        """Find out now, rather than after an epoch, whether saving and validating work."""
        context, batches = self._context, self._settings.num_sanity_val_steps
        if context.hooks.named("on_save"):
            serialization.check({"callbacks": context.hooks.initial_states()})
        context.flags.sync()
        if batches and self._run.validates and not self._controller.reason_to_stop():
            with self._feed.ignoring_changes(), self._evaluator.evaluating():
                self._evaluator.sanity_run(batches)

    def _finish(self, first_step: int) -> None:
        """After the loop has ended without an error: the last checks of the data, and the closing reports."""
        context, run, feed = self._context, self._run, self._feed
        feed.check_sharding()
        if isinstance(self._controller.policy, Length):
            feed.length.warn_if_longer(feed.batches)
        self._stop_reason = self._controller.reason_to_stop() or ""
        if self._stop_reason == "requested":
            self._stop_reason = next(filter(None, context.comm.all_gather(context.stop_reason)), "requested")
        if run.resumed_from is not None and run.step == first_step:
            run.say(f"resume: the run had ended ({self._stop_reason}) after {counted(run.step, 'step')}")
            if self._earlier_summary.get("steps") == run.step:
                self._adopt_earlier_metrics()
        report = context.accel.report()
        if report.line is not None:
            run.say(report.line)
        if report.compile_report is not None:
            text = json.dumps({"compiles": report.compiles, "compile_report": report.compile_report}, indent=1)
            context.tracker.log_text("compile_report", f"```\n{text}\n```", run.step)
        if line := context.captures.describe():
            run.say(line)
            context.tracker.log_text("capture", f"```\n{line}\n```", run.step)
        context.share_warnings()

    def _adopt_earlier_metrics(self) -> None:
        """Take the final log, validation and test of a run that had ended from its summary. No checkpoint has them."""
        earlier, latest = self._earlier_summary, self._context.logger.latest
        self._earlier_metric_steps = dict(earlier.get("metric_steps", {}))
        validated_anew = self._timing.done_at == self._run.step != self._earlier_metric_steps.get("val")
        fresh = {name: value for name, value in latest.items() if validated_anew and name.startswith("val/")}
        latest.update(earlier.get("metrics", {}) | fresh)

    def _warnings(self) -> dict[str, str]:
        return self._earlier_warnings | self._context.console.warnings

    def _before_forced_exit(self, error: BaseException) -> None:
        """The watchdog calls this on its own thread, as the training thread is stuck."""
        self._context.exit_barrier.announce()
        if self._saver is not None:
            self._saver.wait_for_writes()
        self._summarize(error)
        self._context.exit_barrier.close(failed=True)

    def _summarize(self, error: BaseException | None) -> Result:
        """Write the summary and finish the trackers. After an `error`, also upload what there is."""
        context, folder = self._context, self._context.folder
        result = self._result(error)
        # A run that was refused must not replace the summary of the run that it was to resume.
        writes_summary = folder is not None and (self._owns_folder or not folder.summary.exists())
        if writes_summary:
            self._write_summary(result)
        if result.status == "interrupted" and folder is not None and stored_path(folder.checkpoints.last).exists():
            self._run.say(
                f"{result.reason} stopped the run at step {result.steps:,}; resume={str(folder.path)!r} carries it on"
            )
        context.tracker.finish(result.status)
        if folder is not None and error is not None:
            context.remote.upload_last()
        if (warnings := list(self._warnings().values())) != result.warnings:
            result = dataclasses.replace(result, warnings=warnings)
            if writes_summary:
                self._write_summary(result)
        return result

    def _result(self, error: BaseException | None) -> Result:
        context, status, report = self._context, status_after(error), self._context.accel.report()
        validated_at = [at for at in (self._timing.done_at, self._earlier_metric_steps.get("val")) if at is not None]
        return Result(
            status=status,
            reason=self._stop_reason if error is None else _error_name(error),
            steps=self._run.step,
            seconds=round(self._controller.seconds(), 3),
            epochs=self._controller.history(),
            metrics=dict(context.logger.latest),
            metric_steps=self._earlier_metric_steps | ({"val": max(validated_at)} if validated_at else {}),
            best=self._run.best,
            accel={"kind": context.accel.kind, "processes": self._run.world_size, "devices": context.strategy.devices},
            compiles=report.compiles or 0,
            warnings=list(self._warnings().values()),
            skipped_steps=self._guard.skipped,
            compile_report=report.compile_report or {},
            capture=context.captures.summary(),
            error=str(error) if status == "failed" else None,
        )

    def _write_summary(self, result: Result) -> None:
        assert self._context.folder is not None
        with self._context.logger.warning_of_disk_errors():
            write_summary(self._context.folder.path, result)

    def _upload_completed(self, result: Result) -> None:
        """A run counts as completed only once its remote copy is complete."""
        try:
            self._context.remote.upload_last(completed=True)
        except CheckpointError as error:
            self._write_summary(
                dataclasses.replace(result, status="failed", reason=type(error).__name__, error=str(error))
            )
            raise


def _error_name(error: BaseException) -> str:
    if isinstance(error, Interrupted):
        return error.signal.name
    if isinstance(error, KeyboardInterrupt):
        return "SIGINT"
    return type(error).__name__
