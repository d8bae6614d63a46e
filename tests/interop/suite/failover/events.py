"""What an operator or an accident does to a group, and how much of it applications may notice."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from .. import raft
from ..cluster import LOOPBACK, Server
from ..raft import DLedgerGroup, RaftGroup

_SUPERVISOR_SECONDS = 1


@dataclass(frozen=True)
class Event:
    # It gives the time of its last blow. Its block is the time in which the clients are watched.
    happen: Callable[[DLedgerGroup], AbstractContextManager[float]]
    is_planned: bool
    is_in_apache: bool

    @property
    def gap_seconds_max(self) -> float:
        return 1 if self.is_planned else 5


@contextmanager
def _lead(group: DLedgerGroup) -> Iterator[float]:
    assert isinstance(group, RaftGroup)
    heir = _leader_first(group)[1]
    group.command("lead", raft.name(heir))
    heir.wait_until("lead", lambda: group.master() is heir)
    yield time.time()


@contextmanager
def _roll(group: DLedgerGroup) -> Iterator[float]:
    for member in _leader_first(group):
        signalled = time.time()
        group.stop(member, signal.SIGTERM)
        group.start(member)
        group.await_whole()
    yield signalled


@contextmanager
def _members(group: DLedgerGroup) -> Iterator[float]:
    assert isinstance(group, RaftGroup)
    newcomer = group.recruit(LOOPBACK)
    group.start(newcomer)
    newcomer.wait_until("wait to be added", lambda: "member add" in newcomer.log.read_text())
    group.command("add", raft.peer(newcomer))
    leader = group.await_master()
    group.command("remove", raft.name(leader))
    removed = time.time()
    group.dismiss(leader)
    yield removed


@contextmanager
def _kill(group: DLedgerGroup) -> Iterator[float]:
    leader = group.await_master()
    group.stop(leader, signal.SIGKILL)
    time.sleep(_SUPERVISOR_SECONDS)
    group.start(leader)
    yield time.time()


@contextmanager
def _gone(group: DLedgerGroup) -> Iterator[float]:
    leader = group.await_master()
    leader.send_signal(signal.SIGSTOP)
    yield time.time()
    group.stop(leader, signal.SIGKILL)
    group.start(leader)


def _leader_first(group: DLedgerGroup) -> list[Server]:
    first = group.brokers.index(group.await_master())
    return group.brokers[first:] + group.brokers[:first]


EVENTS = {
    "lead": Event(_lead, is_planned=True, is_in_apache=False),
    "roll": Event(_roll, is_planned=True, is_in_apache=True),
    "members": Event(_members, is_planned=True, is_in_apache=False),
    "kill": Event(_kill, is_planned=False, is_in_apache=True),
    "gone": Event(_gone, is_planned=False, is_in_apache=True),
}
