"""The faults, and their choice by seed. Members are named by role, so a seed gives one list."""

import enum
import random
from collections.abc import Collection, Iterator
from dataclasses import dataclass


class Kind(enum.Enum):
    KILL = "kill -9"
    TERM = "SIGTERM"
    PAUSE = "SIGSTOP"
    UNPLUG = "cut from every host"
    SPLIT = "cut from the other members"
    DEAFEN = "cut of packets from the other members"
    MUTE = "cut of packets to the other members"
    BRIDGE = "cut from one member"
    UNLIST = "cut from the name server"
    SLOW = "slow link"
    FULL = "full disk"
    HUNG = "hung disk"
    LEAD = "hand-over"
    ADD = "addition"
    REMOVE = "removal"


_WEIGHTS = {Kind.KILL: 6, Kind.TERM: 3, Kind.PAUSE: 4, Kind.UNPLUG: 2, Kind.SPLIT: 3}
_WEIGHTS |= {Kind.DEAFEN: 2, Kind.MUTE: 2, Kind.BRIDGE: 2, Kind.UNLIST: 1}
_WEIGHTS |= {Kind.SLOW: 3, Kind.FULL: 2, Kind.HUNG: 2, Kind.LEAD: 3, Kind.ADD: 2, Kind.REMOVE: 2}
_CHANGES = {Kind.ADD, Kind.REMOVE}
# Each of the others leaves a majority that reaches everybody, and must carry on.
_STALLING = {Kind.BRIDGE, Kind.UNLIST, Kind.SLOW}
# A member is unfit only after 4 s of these.
_CREEPING = {Kind.FULL, Kind.HUNG, Kind.UNLIST}
_FOUNDERS = 3


@dataclass(frozen=True)
class Fault:
    kind: Kind
    # Counted from the member that leads when the round begins. A new member comes last.
    victim: int
    # Until the round's next step.
    seconds: float
    # The rate of a slow link.
    kilobits: int

    def __str__(self) -> str:
        role = f"follower {self.victim}" if self.victim else "the leader"
        rate = f" of {self.kilobits} kbit/s" if self.kind == Kind.SLOW else ""
        return f"{self.kind.value}{rate}: {role}"

    @property
    def deposes(self) -> bool:
        """Whether it gives the group another leader, if it lasts and is alone."""
        return self.victim == 0 or self.kind == Kind.LEAD


@dataclass(frozen=True)
class Round:
    """Faults that begin one after the other, and then end together."""

    faults: list[Fault]
    # It has one fault. A command must succeed, and sends be acknowledged while the fault lasts.
    demands_progress: bool


def rounds(seed: int, count: int, kinds: Collection[Kind]) -> Iterator[Round]:
    """`count` faults, of which the first are one of each kind, alone and on the leader."""
    chance = random.Random(seed)
    size = _FOUNDERS
    tour = chance.sample([it for it in Kind if it in kinds], len(kinds))
    weights = {kind: weight for kind, weight in _WEIGHTS.items() if kind in kinds}
    while count:
        if tour:
            faults = [_fault(chance, tour.pop(), 0, size, longest=0.5)]
            demands_progress = faults[0].kind not in _STALLING
            if not demands_progress:
                faults = [_fault(chance, faults[0].kind, 0, size)]
        else:
            faults = _overlapping(chance, weights, size)[:count]
            is_survivable = len(faults) == 1 and faults[0].kind not in _STALLING
            demands_progress = is_survivable and chance.random() < 0.5
        size += sum((it.kind == Kind.ADD) - (it.kind == Kind.REMOVE) for it in faults)
        count -= len(faults)
        yield Round(faults, demands_progress)


def _overlapping(chance: random.Random, weights: dict[Kind, int], size: int) -> list[Fault]:
    """Each has another victim, and at most one changes the members."""
    victims = chance.sample(range(size), chance.choices((1, 2, 3), (12, 6, 2))[0])
    if 0 not in victims and chance.random() < 0.6:
        victims[0] = 0
    faults: list[Fault] = []
    for victim in victims:
        has_change = any(it.kind in _CHANGES for it in faults)
        allowed = [it for it in weights if not (has_change and it in _CHANGES)]
        (kind,) = chance.choices(allowed, [weights[it] for it in allowed])
        if faults and faults[-1].kind == Kind.ADD and chance.random() < 0.3:
            victim = faults[-1].victim
        faults.append(_fault(chance, kind, victim, size))
    return faults


def _fault(
    chance: random.Random, kind: Kind, victim: int, size: int, longest: float | None = None
) -> Fault:
    """Additions and removals take turns, so that the group has three or four members."""
    if kind in _CHANGES:
        kind, victim = (Kind.ADD, size) if size == _FOUNDERS else (Kind.REMOVE, victim)
    if kind == Kind.LEAD:
        victim = victim or chance.randrange(1, size)
    # An election comes after 0.8 to 1.6 s, so faults end before, in and after one.
    seconds = chance.uniform(0.1, longest or (6 if kind in _CREEPING else 2.5))
    # A command is soon done, and the next fault is to fall into its work.
    if kind in (*_CHANGES, Kind.LEAD):
        seconds /= 10
    return Fault(kind, victim, seconds, chance.choice((64, 256, 1024)))
