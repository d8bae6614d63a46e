"""What the clients did and saw, in order, and the promises that this must keep."""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

# What a name's first letter says.
KINDS = PLAIN, DELAYED, COMMITTED, ROLLED_BACK = "p", "d", "c", "r"


@dataclass(frozen=True, slots=True)
class Event:
    """One line of `Load.java`, which describes the verbs."""

    verb: str
    source: str
    queue: int
    offset: int
    name: str
    checksum: str
    position: int

    @classmethod
    def parse(cls, line: str) -> Self:
        verb, source, queue, offset, name, checksum, position = line.split()
        # A long run has millions of events, and each of these words is in several.
        verb, source, name, checksum = map(sys.intern, (verb, source, name, checksum))
        return cls(verb, source, int(queue), int(offset), name, checksum, int(position))

    @property
    def place(self) -> tuple[int, int]:
        return self.queue, self.offset


# The source of an ack that came from whichever member the route named.
ROUTED = "-"
# Forgeries are made from the messages that were sent first, so that they cost little.
_SAMPLE_MESSAGES = 5000

# The name of the promise, and an instance of its breach.
Breach = tuple[str, str]


def breaches(history: Sequence[Event], replicas: Sequence[str]) -> Iterator[Breach]:
    """Judges a whole run, which ends with what each of `replicas` holds."""
    by_verb: defaultdict[str, list[Event]] = defaultdict(list)
    for event in history:
        by_verb[event.verb].append(event)
    copies = {it: [end for end in by_verb["final"] if end.source == it] for it in replicas}
    # After a stall, some may be behind or unreadable.
    fullest = max(replicas, key=lambda it: len(copies[it]))
    log = copies[fullest]
    sightings = by_verb["read"] + by_verb["pushed"] + by_verb["final"]
    stored = {event.name: event for event in log}

    sent = {(event.queue, event.name, event.checksum) for event in by_verb["sent"]}
    for event in sightings:
        if (event.queue, event.name, event.checksum) not in sent or event.name[0] == ROLLED_BACK:
            yield "invented", f"{event} was not sent like this, or was rolled back"

    for name, count in Counter(event.name for event in log).items():
        if count > 1:
            yield "repeated", f"{name} was sent once, and is stored {count} times"

    pushed = {event.name for event in by_verb["pushed"]}
    for event in by_verb["acked"]:
        if event.name[0] != ROLLED_BACK and event.name not in stored:
            yield "lost", f"{event} is not stored"
        if event.name[0] != ROLLED_BACK and event.name not in pushed:
            yield "undelivered", f"{event} never reached the push consumer"
    for event in by_verb["read"] + by_verb["pushed"]:
        if event.name not in stored:
            yield "lost", f"{event} was served, and is not stored"

    first: dict[tuple[int, int], Event] = {}
    for event in [it for it in by_verb["acked"] if it.name[0] == PLAIN] + sightings:
        known = first.setdefault(event.place, event)
        if (known.name, known.position) != (event.name, event.position):
            yield "two at one offset", f"{known} and {event}"

    yield from _disorder(history, stored)
    yield from _overtaking(by_verb["acked"])

    for replica, copy in copies.items():
        if {it.place: it.name for it in copy} != {it.place: it.name for it in log}:
            yield "replicas differ", f"{replica} holds {len(copy)}, {fullest} holds {len(log)}"


def _disorder(history: Sequence[Event], stored: dict[str, Event]) -> Iterator[Breach]:
    """A message lies after all in its queue that were acknowledged or served before it was sent.

    A send that failed has no such claim on later ones: it may still have been on its way.
    """
    newest: dict[int, Event] = {}
    for event in history:
        before = newest.get(event.queue)
        if event.verb == "sent":
            if before and (end := stored.get(event.name)) and end.offset <= before.offset:
                yield "out of order", f"{end} was sent after {before}"
        elif event.offset > (before.offset if before else -1):
            newest[event.queue] = event


def _overtaking(acked: Sequence[Event]) -> Iterator[Breach]:
    """Of the messages that went together on one connection, those acknowledged are in order."""
    bursts: defaultdict[str, list[Event]] = defaultdict(list)
    for event in acked:
        bursts[event.name.partition(".")[0]].append(event)
    for burst in bursts.values():
        for earlier, later in pairwise(sorted(burst, key=lambda it: it.name)):
            if later.offset <= earlier.offset:
                yield "overtaken", f"{later} was written after {earlier}"


def blind_spots(history: Sequence[Event], replicas: Sequence[str]) -> list[str]:
    """Breaks each promise in a copy of a good history, and lists those that go unnoticed."""
    sample = set([it.name for it in history if it.verb == "sent"][:_SAMPLE_MESSAGES])
    history = [it for it in history if it.name in sample]
    acked = [it for it in history if it.verb == "acked" and it.name[0] == PLAIN and it.queue == 0]
    early, late = acked[0], acked[-1]
    swap = {early.name: late.offset, late.name: early.offset}
    end = next(it for it in history if it.verb == "final" and it.name == early.name)
    missing = replace(end, source=replicas[-1])
    forgeries = {
        "lost": [it for it in history if (it.verb, it.name) != ("final", late.name)],
        "undelivered": [it for it in history if (it.verb, it.name) != ("pushed", late.name)],
        "invented": [*history, replace(end, verb="read", checksum="0")],
        "repeated": [*history, *(replace(end, source=it, offset=1 << 40) for it in replicas)],
        "two at one offset": [*history, replace(late, verb="read", offset=early.offset)],
        "out of order": [
            replace(it, offset=swap[it.name]) if it.name in swap and it.verb != "sent" else it
            for it in history
        ],
        "overtaken": [*history, replace(late, name=f"{late.name}0", offset=late.offset - 1)],
        "replicas differ": [it for it in history if it != missing],
    }
    return [
        promise
        for promise, forgery in forgeries.items()
        if all(found != promise for found, _ in breaches(forgery, replicas))
    ]
