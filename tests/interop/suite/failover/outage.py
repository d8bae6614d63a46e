"""What one stream of messages went through in a span of time."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

# As in `Traffic.java`.
LANES = 8


@dataclass(frozen=True, slots=True)
class Sighting:
    """One line of `Traffic.java`. The times are when the send began, and when this was seen."""

    verb: str
    number: int
    began: float
    ended: float
    cause: str


@dataclass(frozen=True)
class Outage:
    """The times are the longest of their kinds, in seconds."""

    failures: Counter[str]
    producer_gap: float
    consumer_gap: float
    # From an acknowledgement to the message's delivery. It is infinite for one that never came.
    delay: float
    # The acknowledged messages that first came after a later one of their lane.
    overtaken: int

    @classmethod
    def of(cls, seen: Sequence[Sighting], start: float, end: float) -> Self:
        """A gap that began before `start` counts from there, and one that outlasts `end` whole."""
        sends = [it for it in seen if it.verb != "pushed" and it.ended > start and it.began < end]
        acked = {it.number: it for it in sends if it.verb == "acked"}
        pushed: dict[int, Sighting] = {}
        for it in seen:
            if it.verb == "pushed":
                pushed.setdefault(it.number, it)
        # The lanes that keep moving must not hide one that is stuck.
        stuck, overtaken = 0.0, 0
        previous: dict[int, Sighting] = {}
        for it in pushed.values():
            if it.number in acked:
                before = previous.get(it.number % LANES)
                waiting = max(acked[it.number].ended, before.ended if before else start)
                stuck = max(stuck, it.ended - waiting)
                overtaken += before is not None and before.number > it.number
                previous[it.number % LANES] = it
        delays = (
            pushed[n].ended - it.ended if n in pushed else math.inf for n, it in acked.items()
        )
        return cls(
            Counter(it.cause for it in sends if it.verb == "failed"),
            _gap([it.ended for it in seen if it.verb == "acked"], start, end),
            max(stuck, _gap([it.ended for it in pushed.values()], start, end)),
            max([0.0, *delays]),
            overtaken,
        )


def _gap(times: Sequence[float], start: float, end: float) -> float:
    after = min((it for it in times if it >= end), default=math.inf)
    within = sorted(it for it in times if start < it < end)
    return max(later - earlier for earlier, later in pairwise([start, *within, after]))
