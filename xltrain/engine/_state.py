"""Everything that a run needs in order to carry on, as one checkpoint."""

from __future__ import annotations

import contextlib
from collections import Counter
from typing import TYPE_CHECKING, Any

from torch import Tensor

from xltrain import __version__, _portable, _randomness
from xltrain._batches import digest
from xltrain.engine import _weights
from xltrain.engine._session import Session
from xltrain.engine._store import FORMAT, Saved
from xltrain.errors import ConfigError
from xltrain.hooks import Callback

if TYPE_CHECKING:
    from xltrain.engine._training import Training

_COMPARED_SETTINGS = ("seed", "accumulate_grad_batches", "precision", "gradient_clip_val", "limit_train_batches")


def _named_callbacks(session: Session) -> dict[str, Callback]:
    """By class, so that adding a callback leaves the others their state."""
    seen: Counter[str] = Counter()
    named = {}
    for callback in session.callbacks:
        name = type(callback).__name__
        seen[name] += 1
        named[name if seen[name] == 1 else f"{name} {seen[name]}"] = callback
    return named


def _settings(training: Training) -> dict[str, Any]:
    settings = {name: getattr(training.session.settings, name) for name in _COMPARED_SETTINGS}
    return {**settings, "epoch": repr(training.controller.policy)}


def collect(training: Training) -> dict[str, Any]:
    """The run's state, copied to the host. All processes must call this; it is whole on rank 0."""
    session, updater = training.session, training.updater
    accel, peers = session.accel, session.peers
    training.finite.check()
    agreed = _weights.agreed_buffers(session, updater.batches_trained)
    states = {name: state for name, callback in _named_callbacks(session).items() if (state := callback.state_dict())}
    packed = _portable.pack({"callbacks": states, "evaluation_weights": session.evaluation_weights()}, accel._to_host)
    callbacks = packed["callbacks"]
    digests = {name: digest(state) for name, state in callbacks.items()} if peers.world_size > 1 else {}
    first = peers.broadcast(digests)
    own = {
        "generators": _randomness.capture(),
        "device_generators": {accel.kind: accel._generator_state()},
        "data": training.feed.state_dict(),
        "tally": updater.tally.state_dict(),
        "notes": session.notes.state_dict(),
        "batches_trained": updater.batches_trained,
        "buffers": _weights.buffers(session.task) if agreed else {},
        "callbacks": {name: callbacks[name] for name in digests if digests[name] != first.get(name)},
    }
    processes = peers.gather(_portable.pack(own, accel._to_host))
    model = _weights.on_host(session)
    model.update(agreed)
    training.finite.check_weights(model)
    if peers.rank and not accel._one_program:  # All of XLA's hosts take part in fetching a tensor.
        return {}
    shared = {
        "format": FORMAT,
        "xltrain": __version__,
        "step": session.run.step,
        "epoch": session.run.epoch,
        "seconds": training.seconds(),
        "metrics": session.metrics,
        "warnings": session.earlier_warnings | session.console.warnings,
        "plan": training.plan and training.plan.state_dict(),
        "toggled": training.toggles.state_dict(),
        "settings": _settings(training),
        "position": training.controller.state_dict(),
        "validated_at": training.validation.done_at,
        "validation": training.validation.evaluator.state_dict(),
        "one_program": accel._one_program,
        **updater.state_dict(),
    }
    return {**_portable.pack(shared, accel._to_host), **packed, "model": model, "processes": processes}


def check_portable(training: Training) -> None:
    """Find out now, rather than at the first save, whether the callbacks' state is of a kind that can be saved."""
    if training.session.hooks("_store"):
        for name, callback in _named_callbacks(training.session).items():
            with contextlib.suppress(AttributeError):  # Some of the state may not exist before the first step.
                _portable.check({"callbacks": {name: callback.state_dict()}})


def _own(session: Session, state: dict[str, Any]) -> dict[str, Any] | None:
    """This process's part, if the run has as many processes as it had."""
    return state["processes"][session.run.rank] if len(state["processes"]) == session.run.world_size else None


def restore_position(training: Training, saved: Saved) -> None:
    """The first of three stages: weights, counters and the place in the data."""
    session, state = training.session, saved.state
    if "processes" not in state:
        raise ConfigError(f"{saved.path} holds weights, but no run to carry on. Use init in place of resume.")
    _weights.load(session, state["model"], saved.path)
    _weights.assign(session, state.get("trained_weights", {}))  # In best.pt, the model may hold averages.
    own = _own(session, state)
    if own is not None:
        _weights.assign(session, own["buffers"])
    training.controller.load_state_dict(state["position"])
    session.run.step, session.run.epoch = state["step"], state["epoch"]
    session.metrics.update(state["metrics"])
    training.feed.load_state_dict((own or state["processes"][0])["data"])
    training.validation.done_at = state["validated_at"]
    training.validation.evaluator.load_state_dict(state["validation"])


def restore_updater(training: Training, state: dict[str, Any]) -> None:
    """The second stage, once the run's total is known: optimizers, schedules and running metrics."""
    session, updater = training.session, training.updater
    training.toggles.load_state_dict(state["toggled"])
    updater.load_state_dict(state)
    processes = state["processes"]
    # Under XLA every process holds the figures of all.
    distinct = processes[:1] if state["one_program"] else processes
    updater.tally.load_state_dicts(
        [each["tally"] for each in distinct[session.metric_peers.rank :: session.metric_peers.world_size]]
    )
    session.notes.load_state_dicts([each["notes"] for each in processes[session.run.rank :: session.run.world_size]])
    updater.batches_trained = (_own(session, state) or {}).get("batches_trained", 0)
    now = _settings(training)
    if changes := [
        f"{name} was {value} and is now {now[name]}" for name, value in state["settings"].items() if now[name] != value
    ]:
        session.console.warn("settings", f"The resumed run will differ from an unbroken one: {'; '.join(changes)}.")


def restore_callbacks(session: Session, state: dict[str, Any]) -> None:
    """The last stage, after `on_start`: callbacks, and the generators, which nothing may draw from before the step."""
    own, named = _own(session, state), _named_callbacks(session)
    states = state["callbacks"] | (own["callbacks"] if own else {})
    for name, callback in named.items():
        if name in states:
            callback.load_state_dict(states[name])
    if dropped := [name for name in states if name not in named]:
        session.console.warn(
            "callbacks",
            f"The checkpoint has state for {', '.join(dropped)}, which this run lacks. Add it back to keep that state.",
        )
    session.seed("resumed", state["step"])
    # XLA's hosts must draw alike, and other processes must not.
    if own is not None and (session.run.world_size == 1 or state["one_program"] == session.accel._one_program):
        _randomness.restore(own["generators"])
        if (device := own["device_generators"].get(session.accel.kind)) is not None:
            session.accel._set_generator_state(device)


def adopt(session: Session) -> None:
    """Hand the device all that the first step starts from."""
    states = [value for each in session.run.optimizers for state in each.state.values() for value in state.values()]
    held = [*session.task.parameters(), *session.task.buffers(), *states, *session.evaluation_weights().values()]
    session.accel._adopt([value for value in held if isinstance(value, Tensor)])
