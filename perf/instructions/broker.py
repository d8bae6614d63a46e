"""A broker on loopback that runs under callgrind."""

import os
import random
import re
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from wire import PATIENCE_SECONDS, Account, Client, Failure

_HOUR_MILLIS = 3_600_000
# Whatever follows the clock would make a count depend on the machine's load.
_QUIET = {
    "busyPollMicros": 0,
    "flushIntervalCommitLog": _HOUR_MILLIS,
    "flushConsumerOffsetInterval": _HOUR_MILLIS,
    "flushDelayOffsetInterval": _HOUR_MILLIS,
    "cleanResourceInterval": _HOUR_MILLIS,
    "transactionCheckInterval": _HOUR_MILLIS,
    "channelExpiredTimeout": _HOUR_MILLIS,
}
# Valgrind counts the one instruction that the C library uses for a long copy once for each byte.
_PLAIN_COPIES = {"GLIBC_TUNABLES": f"glibc.cpu.x86_rep_movsb_threshold={1 << 30}"}
_ALLOCATION = re.compile(rb"^cfn=mi_(?:m|z|re)alloc_aligned\ncalls=(\d+) ", re.MULTILINE)
_LOG_LINES_SHOWN = 20


class Count(NamedTuple):
    instructions: int
    allocations: int
    seconds: float
    profile: Path


@dataclass
class Broker:
    client: Client
    pid: int
    home: Path
    metrics_port: int
    dumps: int = 0
    dumped_at: float = field(default_factory=time.monotonic)

    def take_count(self) -> Count:
        """What all threads have run since the last call."""
        # With no time for an invocation, vgdb waits for the broker to run and needs no ptrace.
        options = [f"--pid={self.pid}", f"--vgdb-prefix={self.home}/vgdb", "--max-invoke-ms=0"]
        subprocess.run(
            ["vgdb", *options, "dump"], check=True, capture_output=True, timeout=PATIENCE_SECONDS
        )
        self.dumps += 1
        since, self.dumped_at = self.dumped_at, time.monotonic()
        profile = self.home / f"profile.{self.dumps}"
        text = profile.read_bytes()
        total = re.search(rb"^totals: (\d+)$", text, re.MULTILINE)
        if not total:
            raise Failure("callgrind wrote no total")
        allocations = sum(map(int, _ALLOCATION.findall(text)))
        return Count(int(total[1]), allocations, self.dumped_at - since, profile)

    def metric(self, name: str) -> dict[str, float]:
        """The values of a shard's metric, by core."""
        text = _scrape(self.metrics_port)
        found = re.findall(rf'^{name}{{.*\bcore="(\d+)".*}} (\S+)$', text, re.MULTILINE)
        if not found:
            raise Failure(f"the broker has no metric {name}")
        return {core: float(value) for core, value in found}


@contextmanager
def start(
    binary: Path, home: Path, settings: Mapping[str, object], account: Account | None = None
) -> Iterator[Broker]:
    """Yields a broker that has the topic, and kills it afterwards."""
    port, metrics_port = _free_ports()
    own: dict[str, object] = {
        "bindAddress": "127.0.0.1",
        "brokerIP1": "127.0.0.1",
        "brokerName": "perf",
        "listenPort": port,
        "metricsPromExporterPort": metrics_port,
        "storePathRootDir": home / "store",
        "diskMinFreeBytes": 1,
        "shardCount": 1,
    }
    if account:
        (home / "conf").mkdir()
        (home / "conf/plain_acl.yml").write_text(
            f"accounts:\n  - accessKey: {account.access_key}\n"
            f"    secretKey: {account.secret_key}\n    admin: true\n"
        )
        own |= {"aclEnable": "true", "rocketmqHome": home}
    command = [
        "valgrind",
        "--quiet",
        "--tool=callgrind",
        "--compress-strings=no",
        f"--callgrind-out-file={home}/profile",
        f"--vgdb-prefix={home}/vgdb",
        "--vgdb-poll=100",
        str(binary),
        "broker",
        *(f"--set={key}={value}" for key, value in {**own, **_QUIET, **settings}.items()),
    ]
    environment = {key: value for key, value in os.environ.items() if key != "NAMESRV_ADDR"}
    environment |= _PLAIN_COPIES
    log = home / "log"
    with log.open("w") as output:
        process = subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
    try:
        _await_ready(process, metrics_port)
        with closing(Client(port, account)) as client:
            client.create_topic()
            yield Broker(client, process.pid, home, metrics_port)
    except (Failure, OSError, subprocess.SubprocessError) as error:
        tail = log.read_text(errors="replace").splitlines()[-_LOG_LINES_SHOWN:]
        raise Failure("\n".join([f"{error}. The end of the broker's log:", *tail])) from error
    finally:
        process.kill()
        process.wait()


def _await_ready(process: subprocess.Popen[bytes], metrics_port: int) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        try:
            if re.search(r"^corestage_ready\b.* 1$", _scrape(metrics_port), re.MULTILINE):
                return
        except OSError:
            pass
        time.sleep(0.2)
    raise Failure("the broker did not start")


def _scrape(port: int) -> str:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}/metrics", timeout=PATIENCE_SECONDS) as page:
        return str(page.read().decode())


def _free_ports() -> tuple[int, int]:
    """For clients and for metrics. A broker also takes those two below and one above the first."""
    for first in random.sample(range(30_000, 32_000, 4), 100):
        with ExitStack() as sockets:
            try:
                for port in range(first, first + 4):
                    sockets.enter_context(socket.socket()).bind(("127.0.0.1", port))
            except OSError:
                continue
        return first + 2, first + 1
    raise Failure("there are no free ports")
