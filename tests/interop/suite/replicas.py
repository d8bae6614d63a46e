"""Clusters of several brokers: a master with its slave, or two masters, and what all share."""

import re
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path

from .cluster import (
    BROKER_SETTINGS,
    LOOPBACK,
    Cluster,
    Corestage,
    Host,
    Implementation,
    Server,
    free_port,
)

_GET_ROUTE = 105
_MASTER = re.compile(rb'[{,]"?0"?:"([^"]+)"')


class Replicas(Cluster):
    """A name server and its brokers, by default of one name. `broker` is the first master."""

    def __init__(
        self,
        home: Path,
        namesrv: Implementation,
        broker: Implementation,
        broker_settings: Mapping[str, str],
        hosts: Sequence[Host],
    ) -> None:
        """The first of `hosts` is the name server's, and each other one gets a broker."""
        home.mkdir(parents=True)
        self.home = home
        self.namesrv = _server(namesrv, "namesrv", home, hosts[0])
        self.namesrv.settings["kvConfigPath"] = str(home / "kv.json")
        self._implementation = broker
        self._broker_settings = broker_settings
        self._made = 0
        self._stopped: set[Server] = set()
        self.brokers = [self._new_broker(host) for host in hosts[1:]]
        self.broker = self.brokers[0]

    def obey(self, order: list[str]) -> None:
        """Takes `SIGNAL N`, or `start N KEY=VALUE...`, for the broker with that number."""
        verb, number, *settings = order
        server = self.brokers[int(number)]
        if verb == "start":
            server.settings |= dict(setting.split("=", 1) for setting in settings)
            self.start(server)
            self.await_route(server)
        elif verb in ("SIGSTOP", "SIGCONT"):
            server.send_signal(signal.Signals[verb])
        else:
            self.stop(server, signal.Signals[verb])
            self.namesrv.wait_until(
                "forget the stopped broker", lambda: not self._is_routed(server)
            )

    def environment(self) -> dict[str, str]:
        addresses = ",".join(server.address for server in self.brokers)
        grpc = ",".join(server.grpc_address() for server in self.brokers)
        return super().environment() | {"INTEROP_REPLICAS": addresses, "INTEROP_GRPC_ADDRS": grpc}

    def start(self, server: Server) -> None:
        server.start()
        self._stopped.discard(server)

    def stop(self, server: Server, how: signal.Signals) -> None:
        server.stop(how)
        self._stopped.add(server)

    def require_running(self) -> None:
        """Fails if a server has ended on its own."""
        for server in (self.namesrv, *self.brokers):
            if server not in self._stopped:
                server.require_running()

    def master(self) -> Server | None:
        """The broker that the name server lists as number 0."""
        match = _MASTER.search(self._route())
        address = match and match[1].decode()
        return next((server for server in self.brokers if server.address == address), None)

    def await_master(self) -> Server:
        while (master := self.master()) is None:
            self.namesrv.wait_until("get a master", lambda: self.master() is not None)
        return master

    def await_route(self, server: Server) -> None:
        server.wait_until("register", lambda: self._is_routed(server))

    def _new_broker(self, host: Host) -> Server:
        server = _server(self._implementation, "broker", self.home / f"n{self._made}", host)
        server.settings |= BROKER_SETTINGS | {
            "namesrvAddr": self.namesrv.address,
            "storePathRootDir": str(server.log.parent / "store"),
            "brokerIP1": host.ip,
            "brokerIP2": host.ip,
            "replicationSecret": "only this group knows it",
            **self._broker_settings,
        }
        for port in ("grpcServerPort", "metricsPromExporterPort"):
            if self._made and port in self._broker_settings:
                server.settings[port] = str(free_port())
        self._made += 1
        return server

    def _start(self) -> None:
        for server in (self.namesrv, *self.brokers):
            server.start()
        for server in self.brokers:
            self.await_route(server)
        self.broker = self.await_master()

    def _is_routed(self, server: Server) -> bool:
        return server.address.encode() in self._route()

    def _route(self) -> bytes:
        return self.namesrv.ask(_GET_ROUTE, topic="TBW102") or b""

    def _kill(self) -> None:
        for server in (*self.brokers, self.namesrv):
            server.kill()


class SyncPair(Replicas):
    """Broker 0 is a `SYNC_MASTER`, and broker 1 its slave."""

    def __init__(
        self,
        home: Path,
        namesrv: Implementation,
        broker: Implementation,
        broker_settings: Mapping[str, str],
    ) -> None:
        # With no share of memory, a consumer that is behind at all counts as far behind.
        reads = {"slaveReadEnable": "true", "accessMessageInMemoryMaxRatio": "0"}
        super().__init__(home, namesrv, broker, {**reads, **broker_settings}, [LOOPBACK] * 3)
        master, slave = self.brokers
        master.settings["brokerRole"] = "SYNC_MASTER"
        slave.settings |= {"brokerRole": "SLAVE", "brokerId": "1"}


class TwoMasters(Replicas):
    """Broker 1 is a master of its own, named `broker-b`."""

    def __init__(
        self,
        home: Path,
        namesrv: Implementation,
        broker: Implementation,
        broker_settings: Mapping[str, str],
    ) -> None:
        super().__init__(home, namesrv, broker, broker_settings, [LOOPBACK] * 3)
        self.brokers[1].settings["brokerName"] = "broker-b"

    def master(self) -> Server:
        return self.brokers[0]


def _server(implementation: Implementation, role: str, home: Path, host: Host) -> Server:
    home.mkdir(exist_ok=True)
    settings = {"bindAddress": host.ip} if isinstance(implementation, Corestage) else {}
    return Server(implementation, role, home, settings, host)
