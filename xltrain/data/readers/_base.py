"""What all readers have in common."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader

from xltrain._utils import random_state
from xltrain._utils.digests import Labels, digest, labels_of, same_labels
from xltrain.data._context import Context
from xltrain.data._epochs import listeners, set_epoch
from xltrain.data._loaders import index_sampler, makes_new_batches
from xltrain.data._refills import BatchCopier
from xltrain.data.division._overlap import RankOverlap
from xltrain.data.division._rank_seeds import RankHistory
from xltrain.data.division._verdict import Verdict, doubtful
from xltrain.data.scope import DataRank
from xltrain.data.spec import Data
from xltrain.distributed.comm import Communicator
from xltrain.errors import DataError

STAGES = "its stages and files"
FOLLOWED = "what its positions are carried over"
"""Two kinds of change in a chain: one that a position can't outlast, and one that it can."""


class Reader:
    """Reads one source, a pass at a time: `begin`, `start`, `take` until it gives nothing, `end`."""

    map_style = False
    slack = 0
    """How many batches more than a true length a pass can have, because each worker ends on a short one."""
    workers_drop = False
    """Whether each of several workers drops a short last batch, which a length doesn't allow for."""
    check = 0
    """A fingerprint of all that was read, if it must be the same on every process."""
    seeks = False
    """Whether its marks hold positions, which can be dealt to other workers and processes."""
    refused = False
    """Whether all processes have refused its division together."""
    is_mixed = False
    """Whether it counts its batches in `corpora`."""

    def __init__(self, source: Any, name: str, data: Data, context: Context, history: RankHistory) -> None:
        self.source = source
        self.name = name
        self.shard = data.shard
        self.on_change = data.on_change
        self.context = context
        self.seed = context.seed
        """The seed of the pass. One that is resumed keeps the seed that it began with."""
        self.by_engine = True
        """Whether all processes share one sequence of batches, of which each gets every n-th."""
        self.no_length = ""
        """Why `length` gave None."""
        self.upcoming: list[Any] = []
        """The batch at which the latest `take` began, if there was one."""
        self.corpora: Counter[str] = Counter()
        """The tokens, or else the samples, of each part of a mixture in the batches before those."""
        self._read_ahead = data.read_ahead
        self._history = history
        self._index = 0
        self._announced = False
        self._overlap: RankOverlap | None = None
        self._watched_pass: int | None = None

    def announce(self, index: int, again: bool = False) -> None:
        """Tell the source which pass comes next, as its length may depend on that."""
        if again or not self._announced or index != self._index:
            self._refresh_workers()
            self._index, self._announced = index, True
            set_epoch(self.source, index)

    def repeat_announcement(self, others: list[Reader]) -> None:
        """Tell the pass again to the parts of the source that `others` have since told theirs."""
        shared = {id(member) for other in others for member in listeners(other.source)}
        for member in listeners(self.source):
            if id(member) in shared:
                member.set_epoch(self._index)

    def length(self) -> int | None:
        """What `len` says of the source on this process."""
        # A DataLoader notes that it was asked, and later warns by itself.
        asked = copy.copy(self.source) if isinstance(self.source, DataLoader) else self.source
        try:
            return len(asked)
        except Exception as error:  # A plain loop never asks, so no answer is a fault.
            self.no_length = self._why_no_length(error)
            return None

    def layout(self) -> dict[str, Any]:
        """What a saved place depends on, beyond the loader's settings."""
        return {}

    def changes_since(self, mark: dict[str, Any] | None, changes: dict[str, str]) -> dict[str, str]:
        """The `changes` of the layout, with what the saved `mark` tells of them."""
        return changes

    def foresee_division(self, mark: dict[str, Any] | None) -> bool:
        """Set `by_engine` as `begin` would, on all processes together, if that can be told without beginning."""
        raise NotImplementedError

    def begin(self, index: int, mark: dict[str, Any] | None) -> None:
        """Prepare pass `index` and settle `by_engine`, on all processes together.

        `mark` is what `mark()` gave in a run with as many processes and workers; or, if it `seeks`, with any.
        """
        self.announce(index)
        self._announced = False
        self.upcoming = []
        self._overlap = None

    def start(self, skip: int, stop: int | None, expected: int | None) -> None:
        """Read from batch `skip` up to batch `stop`. `expected` is the first one's digest, if known."""
        raise NotImplementedError

    def take(self, count: int) -> list[Any]:
        """This process's next `count` batches, or fewer at the end."""
        raise NotImplementedError

    def mark(self) -> dict[str, Any]:
        """What, besides the counts, it takes to come back to the start of the latest `take`."""
        return {"by_engine": self.by_engine}

    def is_spent(self, cut: bool) -> bool:
        """Whether the source is known not to start over, after a pass that may have been `cut` short."""
        return False

    def empty_pass(self, index: int, spent: bool) -> DataError:
        """The error for a pass without batches."""
        source = self.source
        lead = f"The {self.name} data ({type(source.dataset if isinstance(source, DataLoader) else source).__name__})"
        if spent:
            return DataError(
                f"{lead} gave no batches in pass {index + 1}: it is spent, as a generator is after one reading. Pass a "
                "function that builds it, such as lambda: make_loader(), or create the generator in __iter__."
            )
        if getattr(source, "drop_last", False):
            return DataError(
                f"{lead} gave no batches: drop_last=True drops the only one if there are fewer than "
                f"batch_size={source.batch_size} samples. Use drop_last=False or a smaller batch_size."
            )
        return DataError(
            f"{lead} gave no batches, and a pass needs at least one. It is empty, or a generator that has been read "
            "already. Check its paths and filters."
        )

    def way_to_resume(self) -> str:
        """How a resumed run would find its place."""
        return "by skipping to it; no skipped sample is loaded"

    def hidden_state(self) -> str | None:
        """In words, a stage whose state a resume by position would lose."""
        return None

    def rebatched(self, saved: dict[str, Any]) -> dict[str, Any]:
        """A feed's saved place in batches of the present size, if it can be told. All processes call this together."""
        return saved

    def has_changed(self, saved: dict[str, Any], expected: int | None) -> bool:
        """After a resumed pass's first `take`: whether it has other samples than those that were due."""
        if expected is None or [expected] == list(map(digest, self.upcoming[:1])):
            return False
        return not same_labels([saved["labels"]], [self.due_labels()])

    def due_labels(self) -> Labels:
        return labels_of(self.upcoming[0]) if self.upcoming else []

    def start_over(self) -> None:
        """Forget the saved place, and all that was done to find it."""

    def speed_advice(self) -> str:
        """What would make the batches come faster."""
        if not isinstance(self.source, DataLoader):
            return "Do less work a sample, or make the batches in more DataLoader workers (num_workers)."
        return f"Raise num_workers (now {self.source.num_workers}), or do less work a sample."

    def audit(self) -> str:
        """The error's text, if the pass so far shows that the division is wrong. All processes ask together."""
        if self._overlap is not None and self._overlap.shows_copies():
            return self._refusal(doubtful("it begins differently on each, yet equal samples reached more than one"))
        return ""

    def end(self) -> None:
        """Let go of the pass."""

    def close(self, abruptly: bool = False) -> None:
        """Let go of everything, persistent workers too."""

    def _refresh_workers(self) -> None:
        """Let persistent workers see what has been changed in the dataset since the last pass."""

    def _why_no_length(self, error: Exception) -> str:
        inner = self.source
        if isinstance(inner, DataLoader) and self.map_style:
            inner = getattr(index_sampler(inner), "sampler", index_sampler(inner))
        elif isinstance(inner, DataLoader):
            inner = inner.dataset
        kind = type(inner).__name__
        if not hasattr(inner, "__len__"):
            return f"{kind} has no __len__"
        return f"{kind}.__len__ raised {type(error).__name__}" + (f": {error}" if str(error) else "")

    def _place_in_turns(self, skip: int) -> tuple[int, int]:
        """This process's first batch after `skip`, and the stride to its next."""
        comm = self.context.comm
        return (skip + comm.rank, comm.world_size) if self.by_engine else (skip, 1)

    def _refills(self) -> BatchCopier | None:
        if makes_new_batches(self.source):
            return None
        return BatchCopier(self.name)

    def _adopt(self, verdict: Verdict) -> None:
        self.by_engine = verdict.by_engine
        if verdict.doubt:
            self.refused = True
            raise DataError(self._refusal(verdict))
        if verdict.finding:
            self._say(verdict.finding)

    def _watch(self, fingerprints_of: Callable[[Any], list[int]]) -> None:
        """Watch this pass for samples that reach several processes, unless an earlier one has been in full."""
        if self._watched_pass in (None, self._index) or not self._history.watched:
            self._watched_pass, self._overlap = self._index, RankOverlap(self.context.comm, fingerprints_of)

    def _refusal(self, verdict: Verdict) -> str:
        return (
            f"It is unclear whether the {self.name} data divides itself among the processes: {verdict.doubt}. Samples "
            f"would be repeated or lost. {verdict.remedy}"
        )

    def _seed(self, purpose: str) -> int:
        return random_state.derive(self.seed, self.name, self._index, purpose)

    def _share(self) -> DataRank:
        comm = self.context.comm if self.shard != "split" else Communicator()
        return DataRank(comm.rank, comm.world_size, self.context.seed)

    def _say(self, text: str) -> None:
        self.context.console.say(f"data: {self.name}: {text}")
