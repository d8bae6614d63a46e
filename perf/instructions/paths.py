"""The load of each path, and the rounds in which it is counted."""

import secrets
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from broker import Broker, start
from wire import MESSAGES_PER_PULL, QUEUES, Account, Client, Failure

ROUNDS = 9
SENDS_PER_ROUND = 1024
# As many as one read of a socket brings with 64 in flight.
SENDS_PER_WINDOW = 32
PULLED_PER_ROUND = 8192
PULLS_PER_WINDOW = 4
# Far less than a round's messages take, so that every round must read them from the disk.
SMALL_CACHE_BYTES = 4 << 20
IDLE_SECONDS = 2
IDLE_COUNTS = 3


class Round(NamedTuple):
    instructions: int
    """For each message."""
    profile: Path


def median(rounds: list[Round]) -> Round:
    return sorted(rounds)[len(rounds) // 2]


def send(binary: Path, home: Path, account: Account | None = None) -> list[Round]:
    with start(binary, home, {}, account) as broker:
        return _count_sends(broker, range(QUEUES))


def send_acl(binary: Path, home: Path) -> list[Round]:
    return send(binary, home, Account("counted", secrets.token_hex(16)))


def send_cross_core(binary: Path, home: Path) -> list[Round]:
    """Even and odd queues are on different cores. The dearer ones are not on the connection's."""
    with start(binary, home, {"shardCount": 2}) as broker:
        even = _count_sends(broker, range(0, QUEUES, 2))
        stored = broker.metric("corestage_shard_messages_total")
        if len(stored) != 2:
            raise Failure("a send cannot cross cores unless two are usable")
        if min(stored.values()) > 0:
            raise Failure("the even queues are not all on one core")
        odd = _count_sends(broker, range(1, QUEUES, 2))
        if len(set(broker.metric("corestage_shard_messages_total").values())) != 1:
            raise Failure("the odd queues are not all on the other core")
        return max(even, odd, key=median)


def pull(binary: Path, home: Path, *, from_disk: bool) -> list[Round]:
    settings = {"cacheMemoryBytes": SMALL_CACHE_BYTES} if from_disk else {}
    with start(binary, home, settings) as broker:
        _send(broker.client, range(QUEUES), PULLED_PER_ROUND)
        if from_disk:
            _send(broker.client, range(QUEUES), SMALL_CACHE_BYTES // 1024)
        broker.client.subscribe()
        rounds = _count(broker, PULLED_PER_ROUND, partial(_pull, broker.client))
        (tail_hits,) = broker.metric("corestage_shard_tail_hits_total").values()
        (misses,) = broker.metric("corestage_shard_cache_misses_total").values()
        if (tail_hits > 0, misses > 0) != (not from_disk, from_disk):
            raise Failure(f"the pulls had {tail_hits:.0f} tail hits and {misses:.0f} cache misses")
        return rounds


PATHS: dict[str, Callable[[Path, Path], list[Round]]] = {
    "send": send,
    "send-acl": send_acl,
    "send-cross-core": send_cross_core,
    "pull-tail": partial(pull, from_disk=False),
    "pull-backlog": partial(pull, from_disk=True),
}


def _count_sends(broker: Broker, queues: Sequence[int]) -> list[Round]:
    return _count(broker, SENDS_PER_ROUND, partial(_send, broker.client, queues))


def _send(client: Client, queues: Sequence[int], messages: int) -> None:
    window = [queues[number % len(queues)] for number in range(SENDS_PER_WINDOW)]
    for _ in range(messages // SENDS_PER_WINDOW):
        client.send(window)


def _pull(client: Client, messages: int) -> None:
    for offset in range(0, messages // QUEUES, MESSAGES_PER_PULL):
        for first in range(0, QUEUES, PULLS_PER_WINDOW):
            client.pull(range(first, first + PULLS_PER_WINDOW), offset)


def _count(broker: Broker, messages: int, load: Callable[[int], None]) -> list[Round]:
    """Counts rounds of `load`, less what an idle broker runs in the same time."""
    load(messages)
    broker.take_count()
    # On a busy machine, what the warm-up has left to do can reach into the first of these.
    idle_counts = []
    for _ in range(IDLE_COUNTS):
        time.sleep(IDLE_SECONDS)
        idle_counts.append(broker.take_count())
    idle = min(idle_counts, key=lambda count: count.instructions / count.seconds)
    rounds = []
    for _ in range(ROUNDS):
        load(messages)
        count = broker.take_count()
        own = count.instructions - idle.instructions * count.seconds / idle.seconds
        if own < messages:
            raise Failure("a round cost no more than an idle broker")
        rounds.append(Round(int(own / messages), count.profile))
    return rounds
