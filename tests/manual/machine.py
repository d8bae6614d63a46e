"""Stands in for machines with the Debian package, so that a page's commands run as they are.

A machine is a directory and a block of loopback ports, which replace the paths and the monitoring
port in a command. `systemctl`, `apt` and `dpkg-deb` do to a real broker what the package would.
There is one binary, which plays both the old version and the new.
"""

import os
import random
import re
import shlex
import signal
import socket
import subprocess
import tarfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection
from pathlib import Path

from pages import ROOT, Block, Failure, expect

HOST = "127.0.0.1"
PATIENCE_SECONDS = 60
MOVED_PATHS = re.compile(r"(?<!\S)/(?=(?:etc|mnt|opt|var)/)")
PACKAGES = (["./new.deb"], ["--allow-downgrades", "./old.deb"])
# The pages' loops poll once a second, and here more often.
PRELUDE = "set -o pipefail; sleep() { command sleep 0.2; }; "


def wait_until(what: str, holds: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not holds():
        expect(time.monotonic() < deadline, f"waited in vain for {what}")
        time.sleep(0.05)


def claim_ports(cleanup: ExitStack) -> int:
    """Returns the first of eight free ports, under the lock that the Rust tests take for them."""
    while True:
        first = 8 * random.randrange(2500, 4000)
        with suppress(OSError), ExitStack() as attempt:
            lock = attempt.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
            lock.bind(f"\0corestage-test-{first}")
            for port in range(first, first + 8):
                socket.create_server((HOST, port)).close()
            cleanup.push(attempt.pop_all())
            return first


class Cluster:
    """A name server, and the machines that use it. Leaving `cleanup` ends their processes."""

    def __init__(self, binary: Path, directory: Path, cleanup: ExitStack) -> None:
        self.binary, self.directory, self.cleanup = binary, directory, cleanup
        self.blocks_run: set[Block] = set()
        port = claim_ports(cleanup)
        self.namesrv = f"{HOST}:{port}"
        (directory / "bin").mkdir(parents=True)
        (directory / "bin/corestage").symlink_to(binary)
        self.environment = {
            "PATH": f"{directory / 'bin'}:{os.environ['PATH']}",
            "HOME": str(directory),
            "NAMESRV_ADDR": self.namesrv,
        }
        log = directory / "namesrv.log"
        self.spawn(log, "namesrv", f"--set=bindAddress={HOST}", f"--set=listenPort={port}")
        wait_until("the name server", lambda: "Corestage is ready" in log.read_text())

    def spawn(self, log: Path, *arguments: str) -> subprocess.Popen[bytes]:
        with log.open("ab") as file:
            process = subprocess.Popen([self.binary, *arguments], stderr=file, env=self.environment)
        self.cleanup.enter_context(process)
        self.cleanup.callback(process.kill)
        return process


class Machine:
    def __init__(self, cluster: Cluster, name: str, **settings: object) -> None:
        self.cluster = cluster
        self.root = cluster.directory / name
        self.store = self.root / "var/lib/corestage/store"
        self.config = self.root / "etc/corestage/broker.conf"
        self.log = self.root / "broker.log"
        self.broker: subprocess.Popen[bytes] | None = None
        for directory in (self.store.parent, self.config.parent, self.root / "mnt/backup"):
            directory.mkdir(parents=True)
        first = claim_ports(cluster.cleanup)
        self.replication, self.monitoring = f"{HOST}:{first + 3}", f"{HOST}:{first + 6}"
        self.configure(
            brokerName="broker-a",
            namesrvAddr=cluster.namesrv,
            brokerIP1=HOST,
            bindAddress=HOST,
            listenPort=first + 2,
            metricsPromExporterPort=first + 6,
            storePathRootDir=self.store,
            mappedFileSizeCommitLog=1 << 20,
            diskMinFreeBytes=1 << 20,
            fileReservedTime=2**31 - 1,
            shutdownForwardingTime=0,
            busyPollMicros=0,
            **settings,
        )

    def configure(self, **settings: object) -> None:
        with self.config.open("a") as file:
            file.writelines(f"{key}={value}\n" for key, value in settings.items())

    def unpack_store(self, fixture: str) -> None:
        with tarfile.open(ROOT / "tests/store_fixture" / fixture) as archive:
            archive.extractall(self.root, filter="data")
        (self.root / "data").rename(self.store)

    def start(self) -> None:
        if self.broker is None:
            self.broker = self.cluster.spawn(self.log, "broker", "-c", str(self.config))

    def stop(self) -> None:
        if self.broker is not None:
            self.broker.terminate()
            expect(self.broker.wait(PATIENCE_SECONDS) == 0, f"the stop failed; see {self.log}")
            self.broker = None

    def is_ready(self) -> bool:
        expect(self.broker and self.broker.poll() is None, f"no broker runs; see {self.log}")
        with suppress(OSError), closing(HTTPConnection(self.monitoring, timeout=10)) as connection:
            connection.request("GET", "/readyz")
            return connection.getresponse().status == 200
        return False

    def attempt(self, command: str) -> tuple[int, str]:
        with subprocess.Popen(
            ["bash", "-c", PRELUDE + command],
            cwd=self.root,
            env=self.cluster.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            process_group=0,
        ) as shell:
            try:
                output, _ = shell.communicate(timeout=PATIENCE_SECONDS)
            except subprocess.TimeoutExpired:
                os.killpg(shell.pid, signal.SIGKILL)
                raise Failure(f"`{command}` did not end; see {self.log}") from None
        return shell.returncode, output

    def shell(self, command: str) -> str:
        status, output = self.attempt(command)
        expect(status == 0, f"`{command}` exited with {status}:\n{output}")
        return output

    def follow(self, block: Block) -> str:
        """Runs each line of a page's block, and returns what they printed."""
        output = "".join(self._run_line(line) for line in block.text.splitlines())
        self.cluster.blocks_run.add(block)
        return output

    def _run_line(self, line: str) -> str:
        line = re.sub(r"\bsudo (-u corestage )?", "", line.strip())
        line = MOVED_PATHS.sub(f"{self.root}/", line).replace(f"{HOST}:5557", self.monitoring)
        match shlex.split(line):
            case ["systemctl", "start", "corestage-broker"]:
                self.start()
            case ["systemctl", "stop", "corestage-broker"]:
                self.stop()
            case ["apt", "install", *package] if package in PACKAGES:
                if self.broker is not None:
                    self.stop()
                    self.start()
            case ["dpkg-deb", "--extract", "new.deb", target]:
                Path(target, "usr/bin").mkdir(parents=True)
                Path(target, "usr/bin/corestage").symlink_to(self.cluster.binary)
            case ["corestage", "status"]:
                # A follower can be ready a moment before its leader has registered as the master.
                wait_until(f"`{line}` to succeed", lambda: self.attempt(line)[0] == 0)
                return self.shell(line)
            case _:
                self._check_confined(line)
                return self.shell(line)
        return ""

    def _check_confined(self, line: str) -> None:
        """An edit to a page must not make the test act on the machine that runs it."""
        rest = line.replace(f"{self.root}/", "").replace(f"http://{self.monitoring}/", "")
        if "AWS_ENDPOINT_URL" in self.cluster.environment:
            rest = rest.replace("s3://", "")
        outside = re.search(r"\b(?:systemctl|apt|dpkg|sudo)\b|(?:^|[ =<>])[/~]|://|:\d", rest)
        expect(not outside, f"`{line}` needs a stand-in")
