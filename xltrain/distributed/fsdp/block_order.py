"""`BlockOrder`: lets the ranks all-gather their blocks without asking each other, while the order stays the same."""

from __future__ import annotations

from collections import deque


class BlockOrder:
    """The blocks that a step function's passes have all-gathered, as `ShardedModel`'s requests, alike on all ranks.

    After two passes with the same order, the next begins with that order as its plan. Every rank joins in all of the
    plan's all-gathers, whether or not it needs them, and only then asks the others for anything else. So a wrong plan
    costs some all-gathers, once, but cannot pair the wrong ones.

    Attributes:
        plan: The requests that are still to come in this pass.
        gathered: Those that this pass has served, planned or not.
        has_skipped: Whether a rank had no use for a planned all-gather. At the end of a pass, all ranks know it.
    """

    def __init__(self) -> None:
        self.plan: deque[int] = deque()
        self.gathered: list[int] = []
        self.has_skipped = False
        self._previous: list[int] = []
        self._is_steady = False

    def begin_pass(self, may_plan: bool) -> None:
        self.plan, self.gathered, self.has_skipped = deque(), [], False
        for request in self._previous if may_plan and self._is_steady else ():
            # A plan has each block once, so that a rank can join in the rest of it from inside a block.
            if request in self.plan or request ^ 1 in self.plan:
                break
            self.plan.append(request)

    def end_pass(self) -> None:
        self._is_steady = self.gathered == self._previous and not self.has_skipped
        self._previous = self.gathered
