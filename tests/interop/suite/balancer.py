"""A Raft group behind a TCP load balancer, which is its stable address for both protocols.

The balancer gives new connections to the ready members in turn. A member whose `/readyz` fails
keeps those that it has. One that does not answer at all has them reset, in under 2 s.
"""

import asyncio
import socket
import struct
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path

from .cluster import HOST, Implementation, Server, free_port
from .raft import RaftGroup, status

_PROBE_PAUSE_SECONDS = 0.25
_PROBE_SECONDS = 1.6
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)

Port = Callable[[Server], int]


class BalancedGroup(RaftGroup):
    """Its settings must have `grpcServerPort`."""

    def __init__(
        self,
        home: Path,
        namesrv: Implementation,
        broker: Implementation,
        broker_settings: Mapping[str, str],
    ) -> None:
        self._balancer = _Balancer()
        settings = {
            "stableBrokerAddr": f"{HOST}:{self._balancer.port}",
            "metricsPromExporterPort": str(free_port()),
        }
        super().__init__(home, namesrv, broker, {**broker_settings, **settings})

    def grpc_endpoints(self) -> str:
        return f"{HOST}:{self._balancer.grpc_port}"

    def master(self) -> Server | None:
        """The name server lists only the balancer as the master."""
        leaders = (it for it in self.brokers if status(it).get("replicationRole") == "leader")
        return next(leaders, None)

    def is_whole(self) -> bool:
        return super().is_whole() and all(map(self._balancer.has_ready, self.brokers))

    def _start(self) -> None:
        self._balancer.start(self.brokers)
        super()._start()

    def _kill(self) -> None:
        self._balancer.stop()
        super()._kill()


class _Balancer:
    def __init__(self) -> None:
        self.port, self.grpc_port = free_port(), free_port()
        self._ready: list[Server] = []
        self._writers: defaultdict[Server, set[asyncio.StreamWriter]] = defaultdict(set)
        self._stopping = threading.Event()

    def start(self, members: Sequence[Server]) -> None:
        """It follows later changes to `members`."""
        threading.Thread(target=asyncio.run, args=(self._run(members),), daemon=True).start()

    def stop(self) -> None:
        self._stopping.set()

    def has_ready(self, member: Server) -> bool:
        return member in self._ready

    async def _run(self, members: Sequence[Server]) -> None:
        ports: dict[int, Port] = {
            self.port: lambda member: member.port,
            self.grpc_port: lambda member: int(member.settings["grpcServerPort"]),
        }
        listeners = [
            await asyncio.start_server(partial(self._serve, behind, count()), HOST, port)
            for port, behind in ports.items()
        ]
        probes: dict[Server, asyncio.Task[None]] = {}
        while not self._stopping.is_set():
            for member in set(members) - probes.keys():
                probes[member] = asyncio.create_task(self._watch(member))
            await asyncio.sleep(_PROBE_PAUSE_SECONDS)
        for listener in listeners:
            listener.close()

    async def _watch(self, member: Server) -> None:
        answered = time.monotonic()
        while True:
            answer = await _probe(member)
            if answer == 200 and member not in self._ready:
                self._ready.append(member)
            elif answer != 200 and member in self._ready:
                self._ready.remove(member)
            if answer is not None:
                answered = time.monotonic()
            elif time.monotonic() - answered > _PROBE_SECONDS:
                _reset(*self._writers[member])
            await asyncio.sleep(_PROBE_PAUSE_SECONDS)

    async def _serve(
        self,
        port: Port,
        turns: "count[int]",
        from_client: asyncio.StreamReader,
        to_client: asyncio.StreamWriter,
    ) -> None:
        first = next(turns) % max(1, len(self._ready))
        for member in self._ready[first:] + self._ready[:first]:
            try:
                from_member, to_member = await asyncio.open_connection(HOST, port(member))
            except OSError:
                continue
            self._writers[member] |= {to_client, to_member}
            try:
                await asyncio.gather(_copy(from_client, to_member), _copy(from_member, to_client))
            except (OSError, asyncio.CancelledError):
                _reset(to_client, to_member)
            self._writers[member] -= {to_client, to_member}
            to_client.close()
            to_member.close()
            return
        _reset(to_client)


async def _probe(member: Server) -> int | None:
    """The status of `/readyz`, if there is an answer in time."""
    with suppress(OSError, IndexError):
        async with asyncio.timeout(_PROBE_SECONDS):
            reader, writer = await asyncio.open_connection(HOST, member.http_port())
            try:
                writer.write(f"GET /readyz HTTP/1.1\r\nHost: {HOST}\r\n\r\n".encode())
                return int((await reader.readline()).split()[1])
            finally:
                writer.close()
    return None


async def _copy(source: asyncio.StreamReader, target: asyncio.StreamWriter) -> None:
    """An orderly close is passed on as one."""
    while data := await source.read(1 << 16):
        target.write(data)
        await target.drain()
    target.write_eof()


def _reset(*writers: asyncio.StreamWriter) -> None:
    for writer in writers:
        if not writer.is_closing():
            connection = writer.get_extra_info("socket")
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
            writer.transport.abort()
