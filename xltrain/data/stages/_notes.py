"""The notes from which a stage can carry on, and how their changes reach whoever saves them."""

from __future__ import annotations

import json
from typing import Any

State = dict[Any, Any]
"""A stage's numbers and keys by name, and the state of each of its inputs. An empty one is the start of a pass."""

Changes = tuple[State, dict[Any, Any]]
"""The entries that a stage has written, and the changes of each of its inputs."""


class Notes:
    """A stage starts from `saved`, and writes to `written` whatever has changed before it yields an item.

    Only changes are handed on, so a batch's position costs the same whatever the size of the buffers.
    """

    def __init__(self, saved: State) -> None:
        self.saved = saved
        self.written: State = {}
        self._inputs: dict[Any, Notes] = {}

    def of_input(self, name: Any = "input") -> Notes:
        """The notes of an input that carries on from where it was."""
        self._inputs[name] = Notes(self.saved.get(name, {}))
        return self._inputs[name]

    def of_restarted_input(self, saved: State) -> Notes:
        """The notes of an input that forgets where it was, and starts from `saved`."""
        self.written["input"] = copy_state(saved)
        self._inputs["input"] = Notes(saved)
        return self._inputs["input"]

    def take_changes(self) -> Changes:
        """What has been written here and in the inputs since the last call."""
        written = self.written.copy()
        self.written.clear()
        return written, {name: notes.take_changes() for name, notes in self._inputs.items()}


def copy_state(state: State) -> State:
    """A copy that `apply` may change. It shares the keys and lists, which are only ever replaced."""
    return {name: copy_state(value) if type(value) is dict else value for name, value in state.items()}


def apply(state: State, changes: Changes) -> None:
    written, inputs = changes
    state.update(written)
    for name, inner in inputs.items():
        apply(state.setdefault(name, {}), inner)


def to_text(state: State) -> str:
    """One string, which is far quicker to gather and to save than a buffer's worth of tuples."""
    return json.dumps(state, separators=(",", ":"))


def from_text(text: str) -> State:
    return json.loads(text, object_pairs_hook=_restored)


def _restored(pairs: list[tuple[str, Any]]) -> State:
    state: State = {}
    for name, value in pairs:
        state[int(name) if name.isdigit() else name] = _as_tuples(value)
    return state


def _as_tuples(value: Any) -> Any:
    if type(value) is list:
        return tuple([_as_tuples(each) for each in value])
    return value
