"""A Raft group of Corestage's, whose members can change, and a DLedger group of Apache's."""

import json
import os
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from . import processes
from .cluster import BROKER_NAME, LOOPBACK, Corestage, Host, Implementation, Server
from .peers import SetupError
from .replicas import Replicas

_GET_RUNTIME_INFO = 28
_NEARLY_NO_LAG_BYTES = 1 << 16


def name(member: Server) -> str:
    return member.settings["dLegerSelfId"]


def peer(member: Server) -> str:
    """The member as `dLegerPeers` and `corestage member add` take it."""
    return f"{name(member)}-{member.host.ip}:{member.port + 1}"


class DLedgerGroup(Replicas):
    """Three members, set up with DLedger's keys."""

    def __init__(
        self,
        home: Path,
        namesrv: Implementation,
        broker: Implementation,
        broker_settings: Mapping[str, str],
        hosts: Sequence[Host] = (LOOPBACK,) * 4,
    ) -> None:
        super().__init__(home, namesrv, broker, broker_settings, hosts)
        for member in self.brokers:
            member.settings["dLegerPeers"] = ";".join(map(peer, self.brokers))

    def await_whole(self) -> None:
        for member in self.brokers:
            self.await_route(member)
        self.await_master()

    def _new_broker(self, host: Host) -> Server:
        member = super()._new_broker(host)
        member.settings |= {"enableDLegerCommitLog": "true", "dLegerGroup": "InteropGroup"}
        member.settings["dLegerSelfId"] = member.log.parent.name
        return member


class RaftGroup(DLedgerGroup):
    """Corestage's members. `brokers` has the present ones, and any that waits to be added."""

    def grpc_endpoints(self) -> str:
        """What an SDK is given to dial."""
        return ";".join(member.grpc_address() for member in self.brokers)

    def is_whole(self) -> bool:
        """Whether every member is fit, is connected to all others, and has nearly caught up."""

        def keeps_up(member: Server) -> bool:
            table = status(member)
            return (
                table.get("replicationPeers") == str(len(self.brokers) - 1)
                and table.get("replicationFit") == table.get("replicationCaughtUp") == "true"
                and int(table.get("replicationLagBytes", _NEARLY_NO_LAG_BYTES))
                < _NEARLY_NO_LAG_BYTES
            )

        return all(map(keeps_up, self.brokers))

    def await_whole(self) -> None:
        self.brokers[0].wait_until("see its group whole", self.is_whole)

    def recruit(self, host: Host) -> Server:
        """A new member with an empty store, for the caller to start and add."""
        member = self._new_broker(host)
        self.brokers.append(member)
        member.settings["dLegerPeers"] = ";".join(map(peer, self.brokers))
        self._stopped.add(member)
        return member

    def expect_exit(self, member: Server) -> None:
        self._stopped.add(member)

    def dismiss(self, member: Server) -> None:
        """Waits for a removed member to end by itself."""
        member.await_exit("its removal")
        self.brokers.remove(member)

    def begin_command(self, *words: str) -> subprocess.Popen[str]:
        """Starts `corestage member WORDS`."""
        assert isinstance(self._implementation, Corestage)
        command = [str(self._implementation.binary), "member", *words]
        command += ["--broker", BROKER_NAME, "-n", self.namesrv.address]
        environment = os.environ | {"HOME": str(self.home)}
        return processes.spawn(command, self.home, environment, subprocess.PIPE)

    def command(self, *words: str) -> str:
        """The output of `corestage member WORDS`, which must succeed."""
        return require_success(self.begin_command(*words))

    def roles(self) -> dict[str, str]:
        """Each member's role by its name, as `corestage member list` has it."""
        members = json.loads(self.command("list", "--json"))["members"]
        return {member["name"]: member["role"] for member in members}


def require_success(command: subprocess.Popen[str], patience_seconds: float = 120) -> str:
    try:
        output, _ = command.communicate(timeout=patience_seconds)
    except subprocess.TimeoutExpired:
        command.kill()
        output = f"{command.communicate()[0]}\nIt was killed after {patience_seconds} s."
    if command.returncode != 0:
        raise SetupError(f"{command.args!r} ended with status {command.returncode}:\n{output}")
    return output


def status(member: Server) -> dict[str, str]:
    """What `mqadmin brokerStatus` shows, or nothing if the member does not answer."""
    table: dict[str, str] = json.loads(member.ask(_GET_RUNTIME_INFO) or "{}").get("table", {})
    return table
