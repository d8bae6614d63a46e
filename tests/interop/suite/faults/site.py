"""The group with its network and disks, and what each kind of fault does to them."""

import signal
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from .. import raft
from ..cluster import Corestage, Server, free_port
from ..raft import RaftGroup
from . import disks
from .disks import Disk, Medium
from .network import Network, Route
from .schedule import Fault, Kind

_SETTINGS = {
    # Segments roll every few seconds, and a full disk deletes none.
    "mappedFileSizeCommitLog": str(256 << 10),
    "cleanFileForciblyEnable": "false",
    # A transaction stays open through any outage.
    "transactionCheckMax": "1000000",
    "shutdownForwardingTime": "500",
}


class Site:
    def __init__(self, scratch: Path, binary: Path) -> None:
        self._network = Network()
        self._medium = disks.best_medium(scratch)
        self._disks: dict[Server, Disk] = {}
        self.clients = self._network.add_host()
        hosts = [self._network.add_host() for _ in range(4)]
        settings = _SETTINGS | {"metricsPromExporterPort": str(free_port())}
        server = Corestage(binary)
        self.group = RaftGroup(scratch / "group", server, server, settings, hosts)
        # The `corestage member` commands of this round.
        self.commands: list[subprocess.Popen[str]] = []

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self._close_disks)
            for member in self.group.brokers:
                self._give_disk(member)
            stack.enter_context(self.group)
            yield

    def impossible(self) -> dict[Kind, str]:
        """The kinds that this machine cannot do, and why."""
        reasons = {}
        if why := self._network.why_not_slow(self.clients):
            reasons[Kind.SLOW] = why
        if self._medium != Medium.EXT4:
            reasons[Kind.HUNG] = "cannot mount and freeze an ext4 image, which needs root"
        if self._medium is None:
            reasons[Kind.FULL] = "cannot mount a filesystem"
        return reasons

    def store(self, member: Server) -> Path:
        path = Path(member.settings["storePathRootDir"])
        return self._disks[member].from_outside(path) if member in self._disks else path

    def recruit(self) -> Server:
        member = self.group.recruit(self._network.add_host())
        self._give_disk(member)
        self._start(member)
        return member

    def dismiss(self, member: Server) -> None:
        self.group.dismiss(member)
        if disk := self._disks.pop(member, None):
            disk.discard()

    @contextmanager
    def suffering(self, fault: Fault, victim: Server) -> Iterator[None]:
        """The fault ends with the block, also after a failure. A command may outlast it."""
        with ExitStack() as mend:
            match fault.kind:
                case Kind.KILL | Kind.TERM:
                    how = signal.SIGKILL if fault.kind == Kind.KILL else signal.SIGTERM
                    self.group.stop(victim, how)
                    mend.callback(self._start, victim)
                case Kind.PAUSE:
                    victim.send_signal(signal.SIGSTOP)
                    mend.callback(victim.send_signal, signal.SIGCONT)
                case Kind.SLOW:
                    self._network.slow_down(victim.host, fault.kilobits)
                    mend.callback(self._network.speed_up, victim.host)
                case Kind.FULL if "Corestage is ready" not in victim.log.read_text():
                    print("  left out: a new member that cannot make its store rightly exits")
                case Kind.FULL | Kind.HUNG:
                    do, undo = ("fill", "clear") if fault.kind == Kind.FULL else ("freeze", "thaw")
                    self._disks[victim].order(do)
                    mend.callback(self._disks[victim].order, undo)
                case Kind.LEAD | Kind.ADD | Kind.REMOVE:
                    if fault.kind == Kind.REMOVE:
                        self.group.expect_exit(victim)
                    self.commands.append(self.group.begin_command(*words(fault.kind, victim)))
                case _:
                    routes = self._routes(fault.kind, victim)
                    self._network.cut(routes)
                    mend.callback(self._network.mend, routes)
            yield

    def _start(self, member: Server) -> None:
        """Once the HTTP port is open, the process takes SIGTERM as an order."""
        self.group.start(member)
        member.wait_until("open its HTTP port", lambda: member.host.listens(member.http_port()))

    def _give_disk(self, member: Server) -> None:
        if self._medium is not None:
            disk = self._disks[member] = Disk(member.log.parent, self._medium)
            member.settings["storePathRootDir"] = str(disk.place / "store")
            member.host = replace(member.host, launcher=member.host.launcher + disk.launcher)

    def _close_disks(self) -> None:
        for disk in self._disks.values():
            disk.close()

    def _routes(self, kind: Kind, victim: Server) -> list[Route]:
        members = [member.host for member in self.group.brokers if member is not victim]
        namesrv = self.group.namesrv.host
        others = {
            Kind.UNPLUG: [*members, namesrv, self.clients],
            Kind.BRIDGE: members[:1],
            Kind.UNLIST: [namesrv],
        }.get(kind, members)
        inward = [(other, victim.host) for other in others if kind != Kind.MUTE]
        return inward + [(victim.host, other) for other in others if kind != Kind.DEAFEN]


def words(kind: Kind, member: Server) -> tuple[str, str]:
    """The arguments of `corestage member` for a hand-over, an addition or a removal."""
    if kind == Kind.ADD:
        return "add", raft.peer(member)
    return "lead" if kind == Kind.LEAD else "remove", raft.name(member)
