"""Runs one `Observer.java`, and collects what it sees."""

import json
import os
import subprocess
import threading
from collections.abc import Mapping

from .. import peers, processes
from ..peers import SetupError
from ..raft import DLedgerGroup
from .outage import LANES, Outage, Sighting

STREAMS = PLAIN, ORDERED = "plain", "ordered"

_CREATE_TOPIC = 17
_CREATE_GROUP = 200
# More than the shards, so that each topic is on all of them.
_QUEUES = "4"


class Application:
    def __init__(self, group: DLedgerGroup, client: str, environment: Mapping[str, str]) -> None:
        self.client = client
        self._seen: dict[str, list[Sighting]] = {stream: [] for stream in STREAMS}
        topics = [f"{client}-{stream}" for stream in STREAMS]
        for topic, stream in zip(topics, STREAMS, strict=True):
            _create(group, topic, stream == ORDERED)
        home = group.home / client
        home.mkdir()
        self._log = home / "output.log"
        command = [*peers.java(client, home), "interop.Observer", *topics]
        self._program = processes.spawn(command, home, os.environ | environment, subprocess.PIPE)
        threading.Thread(target=self._read, daemon=True).start()

    def has_delivered(self, start: float, end: float) -> bool:
        """Whether all that was acknowledged from `start` on came, until a round after `end`."""
        if self._program.poll() is not None:
            raise SetupError(f"the client {self.client} has ended; see {self._log}")
        for seen in self._seen.values():
            recent = [it for it in seen if it.ended > start]
            acked = [it for it in recent if it.verb == "acked" and it.began > start]
            later = [it for it in acked if it.began > end][:LANES]
            owed = {it.number for it in acked if it.began <= end} | {it.number for it in later}
            if len(later) < LANES or owed - {it.number for it in recent if it.verb == "pushed"}:
                return False
        return True

    def outages(self, start: float, end: float) -> dict[str, Outage]:
        return {name: Outage.of(seen.copy(), start, end) for name, seen in self._seen.items()}

    def stop(self) -> None:
        self._program.kill()
        self._program.wait()

    def _read(self) -> None:
        assert self._program.stdout is not None
        with self._log.open("w", buffering=1) as log:
            for line in self._program.stdout:
                log.write(line)
                if line.startswith("event ") and line.endswith("\n"):
                    _, stream, verb, number, began, ended, cause = line[:-1].split(" ", 6)
                    times = int(began) / 1e3, int(ended) / 1e3
                    self._seen[stream].append(Sighting(verb, int(number), *times, cause))


def _create(group: DLedgerGroup, name: str, is_ordered: bool) -> None:
    """A topic and a consumer group. Over gRPC, it is the group that says whether order is kept."""
    topic = {"topic": name, "defaultTopic": "TBW102", "perm": "6", "order": "false"}
    topic |= {"readQueueNums": _QUEUES, "writeQueueNums": _QUEUES, "topicFilterType": "SINGLE_TAG"}
    consumers = json.dumps({"groupName": name, "consumeMessageOrderly": is_ordered}).encode()

    def are_made() -> bool:
        master = group.await_master()
        return None not in (
            master.ask(_CREATE_TOPIC, **topic),
            master.ask(_CREATE_GROUP, consumers),
        )

    group.namesrv.wait_until(f"see {name} made", are_made)
