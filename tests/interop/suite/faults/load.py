"""Runs `Load.java`, and collects its history."""

import os
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Callable

from .. import peers, processes
from ..cluster import Host
from ..peers import SetupError
from ..raft import RaftGroup
from .history import KINDS, PLAIN, ROUTED, Event

QUEUES = 6
_PATIENCE_SECONDS = 60
_PROGRESS_MESSAGES = 5
_EVENT = "event "


class StallError(Exception):
    """The group has stopped taking sends, or does not do what it was told."""


class Load:
    def __init__(self, group: RaftGroup, host: Host, client: str, pace_millis: int) -> None:
        self.history: list[Event] = []
        self._group = group
        self._sent_at: dict[str, int] = {}
        # For each queue, the places in the history where its acknowledged messages were sent.
        self._acked: list[list[int]] = [[] for _ in range(QUEUES)]
        home = group.home / client
        home.mkdir()
        self._log = home / "history.log"
        levels = ("-Drocketmq.client.logLevel=ERROR", "-Drocketmq.log.level=ERROR")
        command = [*host.launcher, *peers.java(client, home, *levels), "interop.Load"]
        command += [str(QUEUES), str(pace_millis)]
        environment = os.environ | group.environment()
        self._program = processes.spawn(command, home, environment, subprocess.PIPE)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        self.follow_members()

    def follow_members(self) -> None:
        """Has the program read from each of the group's present members, and send to each."""
        self.replicas = [member.address for member in self._group.brokers]
        print(*self.replicas, file=self._program.stdin, flush=True)

    def await_progress(self, when: str) -> None:
        """Waits until every queue has acknowledged several messages that were sent from now on."""
        now = len(self.history)

        def has_moved(acked: list[int]) -> bool:
            return len(acked) >= _PROGRESS_MESSAGES and acked[-_PROGRESS_MESSAGES] >= now

        self.await_condition(
            f"a queue took nothing {when}", lambda: all(map(has_moved, self._acked))
        )

    def await_every_kind(self) -> None:
        """The client retries for ever, so what never works would otherwise owe nothing."""
        now = len(self.history)

        def has_seen_all() -> bool:
            recent = self.history[now:]
            kinds = {event.name[0] for event in recent if event.verb == "acked"}
            read = {event.source for event in recent if event.verb == "read"}
            took = {event.source for event in recent if event.verb == "acked"}
            return kinds == set(KINDS) and (read & took).issuperset(self.replicas)

        self.await_condition(
            "a kind of message, or a member's reads or sends, did not work", has_seen_all
        )

    def await_condition(self, complaint: str, holds: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not holds():
            self._group.require_running()
            if self._program.poll() is not None:
                raise self._failure()
            if time.monotonic() > deadline:
                raise StallError(f"{complaint}, for {_PATIENCE_SECONDS} s")
            time.sleep(0.05)

    def finish(self) -> None:
        """Ends the sends, and waits for the program to read what each replica holds."""
        assert self._program.stdin is not None
        self._program.stdin.close()
        self._reader.join(10 * _PATIENCE_SECONDS)
        if self._reader.is_alive() or self._program.wait() != 0:
            raise self._failure()

    def summary(self) -> str:
        counts = Counter(event.verb for event in self.history)
        held = sum(it.verb == "acked" and it.name[0] != PLAIN for it in self.history)
        fixed = sum(it.verb == "acked" and it.source != ROUTED for it in self.history)
        return (
            f"{counts['sent']} messages sent, {counts['acked']} acknowledged "
            f"({held} delayed or in transactions, {fixed} at a fixed member), "
            f"{counts['pushed']} pushed, {counts['read']} read from the members meanwhile"
        )

    def _read(self) -> None:
        assert self._program.stdout is not None
        with self._log.open("w", buffering=1) as log:
            for line in self._program.stdout:
                log.write(line)
                if not line.startswith(_EVENT):
                    continue
                try:
                    event = Event.parse(line.removeprefix(_EVENT))
                except ValueError:
                    # A damaged name. Nothing like it was sent, so it counts as invented.
                    event = Event("pushed", "-", -1, -1, repr(line), "-", -1)
                if event.verb == "sent":
                    self._sent_at[event.name] = len(self.history)
                elif event.verb == "acked" and event.name[0] == PLAIN and event.source == ROUTED:
                    self._acked[event.queue].append(self._sent_at[event.name])
                self.history.append(event)

    def _failure(self) -> SetupError:
        said = [it for it in self._log.read_text().splitlines() if not it.startswith(_EVENT)]
        return SetupError("\n".join(["the Java client failed:", *said[-20:]]))
