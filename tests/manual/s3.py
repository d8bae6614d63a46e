"""MinIO on loopback, behind a proxy that breaks some of the requests."""

import itertools
import selectors
import shutil
import socket
import struct
import subprocess
import threading
from collections import Counter
from contextlib import closing, suppress
from http.client import HTTPConnection
from socketserver import BaseRequestHandler, ThreadingTCPServer

from machine import HOST, Cluster, claim_ports, wait_until
from pages import Failure

KEY, SECRET = "backups", "the-secret-of-a-test"
BUSY = b"HTTP/1.1 503 Slow Down\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
# What becomes of each connection, in turn. A cut comes after this many bytes in one direction.
FATES = ("busy", "cut", "cut", "whole", "cut")
CUT_BYTES = 300_000


class Proxy(ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, port: int, upstream: int) -> None:
        super().__init__((HOST, port), Relay)
        self.upstream = upstream
        self.fates = itertools.cycle(FATES)
        self.faults: Counter[str] = Counter()


class Relay(BaseRequestHandler):
    server: Proxy

    def handle(self) -> None:
        client: socket.socket = self.request
        fate = next(self.server.fates)
        with suppress(OSError), socket.create_connection((HOST, self.server.upstream)) as store:
            if fate == "busy":
                client.sendall(BUSY if client.recv(1 << 16) else b"")
                self.server.faults["busy"] += 1
            elif busier := relay(client, store, CUT_BYTES if fate == "cut" else 1 << 60):
                client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                client.close()
                self.server.faults[busier] += 1


def relay(client: socket.socket, store: socket.socket, limit: int) -> str | None:
    """Returns the direction that has reached the limit, if one has."""
    passed: Counter[str] = Counter()
    with selectors.DefaultSelector() as selector:
        selector.register(client, selectors.EVENT_READ, (client, store, "upload"))
        selector.register(store, selectors.EVENT_READ, (store, client, "download"))
        while True:
            for key, _ in selector.select():
                source, sink, direction = key.data
                if not (data := source.recv(1 << 16)):
                    return None
                passed[direction] += len(data)
                if passed[direction] > limit:
                    return str(direction)
                sink.sendall(data)


def start(cluster: Cluster, bucket: str) -> Proxy:
    """Makes the cluster's commands use it."""
    minio = shutil.which("minio")
    if minio is None:
        raise Failure("there is no minio on the PATH; install conda-forge's minio-server")
    port, data = claim_ports(cluster.cleanup), cluster.directory / "minio"
    (data / bucket).mkdir(parents=True)
    environment = {
        "HOME": str(cluster.directory),
        "MINIO_ROOT_USER": KEY,
        "MINIO_ROOT_PASSWORD": SECRET,
        "MINIO_BROWSER": "off",
        "MINIO_UPDATE": "off",
    }
    with (cluster.directory / "minio.log").open("wb") as log:
        command = [minio, "server", "--quiet", "--address", f"{HOST}:{port}", str(data)]
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
    cluster.cleanup.enter_context(process)
    cluster.cleanup.callback(process.kill)

    def is_ready() -> bool:
        with suppress(OSError), closing(HTTPConnection(HOST, port, timeout=10)) as connection:
            connection.request("GET", "/minio/health/cluster")
            return connection.getresponse().status == 200
        return False

    wait_until("MinIO", is_ready)
    proxy = cluster.cleanup.enter_context(Proxy(port + 1, port))
    threading.Thread(target=proxy.serve_forever, daemon=True).start()
    cluster.cleanup.callback(proxy.shutdown)
    cluster.environment |= {
        "AWS_ENDPOINT_URL": f"http://{HOST}:{port + 1}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
    }
    return proxy
