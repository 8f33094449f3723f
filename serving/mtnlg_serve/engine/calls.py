"""A call is what one client asked for at once: a request, or thousands. Calls take turns by fair queueing."""

from __future__ import annotations

from collections import OrderedDict

from mtnlg_serve.engine.sequence import Sequence

FEW_CHOICES = 8
_SHORT_PREFILL = 512  # In the unit of `StepCosts`, like all work here.


class Call:
    def __init__(self, served: float) -> None:
        self.running: dict[Sequence, None] = {}  # The oldest first.
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.open_requests = 0
        self.is_short = True
        self.served = served  # The work that it has been given, on the clock of `Turns`.
        self.work_left = 0.0
        self._work, self._choices = 0.0, 0

    def expect(self, work: float, choices: int = 0) -> None:
        """Its prefill has grown by `work`, or has shrunk by a hit in the prefix cache."""
        self._work, self._choices, self.work_left = self._work + work, self._choices + choices, self.work_left + work
        self.is_short = self._work <= _SHORT_PREFILL and self._choices <= FEW_CHOICES

    @property
    def num_blocks(self) -> int:
        return sum(sequence.num_blocks for sequence in self.running)

    @property
    def newest(self) -> Sequence:
        return next(reversed(self.running))


class Turns:
    """The call goes first whose next turn would end first, if all were served at the same rate.

    So a short prompt passes long ones, which alternate in whole steps. None starves, since the clock overtakes it.
    """

    def __init__(self, turn: float) -> None:
        self._turn = turn
        self.clock = 0.0  # The work that a call would have been given, had it always wanted more.
        self._contenders = 1

    def order(self, calls: list[Call]) -> list[Call]:
        self._contenders = len(calls)
        for call in calls:  # Neither a pause nor a time without rivals counts for long.
            call.served = min(max(call.served, self.clock - self._turn), self.clock + self._turn)
        return sorted(calls, key=lambda call: call.served + min(max(call.work_left, 0), self._turn))

    def charge(self, call: Call, work: float) -> None:
        call.served += work
        call.work_left -= work
        self.clock += work / self._contenders
