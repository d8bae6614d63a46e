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
    allocations: int
    """For 1,000 messages."""
    profile: Path


def median(rounds: list[Round]) -> Round:
    return sorted(rounds)[len(rounds) // 2]


def send(
    binary: Path, home: Path, account: Account | None = None, back_end: str = "auto"
) -> list[Round]:
    with start(binary, home, {"ioBackend": back_end}, account) as broker:
        return _count_sends(broker, range(QUEUES))


def send_acl(binary: Path, home: Path) -> list[Round]:
    return send(binary, home, Account("counted", secrets.token_hex(16)))


def send_cross_core(binary: Path, home: Path, cores: int, back_end: str = "auto") -> list[Round]:
    """Sends to the queues of one shard, on another core than the broker's first connection."""
    settings = {"shardCount": cores, "coreCount": cores, "ioBackend": back_end}
    with start(binary, home, settings) as broker:
        for first in range(cores):
            broker.client.send([first])
            if broker.metric("corestage_shard_messages_total")["1"] > 0:
                return _count_sends(broker, range(first, QUEUES, cores))
        raise Failure("no queue is on the second core")


def send_to_all_cores(binary: Path, home: Path) -> list[Round]:
    """Each queue has a core of its own, so a core is woken for two sends."""
    with start(binary, home, {"shardCount": QUEUES, "coreCount": QUEUES}) as broker:
        return _count_sends(broker, range(QUEUES))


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
    "send-cross-core": partial(send_cross_core, cores=2),
    "send-cross-core-16": partial(send_cross_core, cores=16),
    "send-all-cores-16": send_to_all_cores,
    "send-epoll": partial(send, back_end="epoll"),
    "send-cross-core-epoll": partial(send_cross_core, cores=2, back_end="epoll"),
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
        idle_share = count.seconds / idle.seconds
        own = count.instructions - idle.instructions * idle_share
        allocations = count.allocations - idle.allocations * idle_share
        if own < messages:
            raise Failure("a round cost no more than an idle broker")
        if count.allocations == 0:
            raise Failure("the profile names no call of the allocator")
        rounds.append(Round(int(own / messages), int(1000 * allocations / messages), count.profile))
    return rounds
