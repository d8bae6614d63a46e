"""Runs the Dockerfile's last stage under runc, on a bridge, with no container engine.

The process must have its own network, mount and process namespaces. This machine's /usr stands in
for the base image.
"""

import contextlib
import itertools
import json
import os
import shutil
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

REPOSITORY = Path(__file__).resolve().parents[2]
GATEWAY = "192.0.2.1"
# Only a failing test waits this long.
PATIENCE = 120

T = TypeVar("T")
Address = tuple[str, int]
began = time.monotonic()


class Failure(Exception):
    pass


def passed(what: str) -> None:
    print(f"ok  [{time.monotonic() - began:3.0f} s] {what}\n", end="", flush=True)


def check(condition: object, problem: str) -> None:
    if not condition:
        raise Failure(problem)


def run(*command: str | Path, env: Mapping[str, str] | None = None, feed: str = "") -> str:
    done = subprocess.run(
        command,
        capture_output=True,
        text=True,
        input=feed,
        timeout=PATIENCE,
        env={**os.environ, **(env or {})},
    )
    words = " ".join(map(str, command))
    check(done.returncode == 0, f"{words}: status {done.returncode}: {done.stdout}{done.stderr}")
    return done.stdout


def refused(text: str, action: Callable[[], object]) -> None:
    try:
        action()
    except Failure as failure:
        check(text in str(failure), f"wanted a refusal with '{text}', got: {failure}")
    else:
        raise Failure(f"wanted a refusal with '{text}', but it succeeded")


def eventually(what: str, attempt: Callable[[], T | None]) -> T:
    """Tries until the result is true, and returns it."""
    deadline, last = time.monotonic() + PATIENCE, ""
    while time.monotonic() < deadline:
        try:
            if result := attempt():
                return result
        except (Failure, OSError) as error:
            last = f": {error}"
        time.sleep(0.1)
    raise Failure(f"gave up waiting for {what}{last}")


class Image:
    def __init__(self, corestage: Path, root: Path) -> None:
        self.root = root
        self.env = {"PATH": "/usr/local/bin:/usr/bin"}
        self.settings: dict[str, str] = {}
        for name in ("usr", "etc", "proc", "dev", "sys", "tmp", "local"):
            (root / name).mkdir(parents=True)
        for name in ("bin", "lib", "lib64"):
            (root / name).symlink_to(f"usr/{name}")
        (root / "etc/nsswitch.conf").write_text("hosts: files\n")
        stage = (REPOSITORY / "Dockerfile").read_text().rsplit("\nFROM ", 1)[1]
        for line in stage.splitlines():
            instruction, _, rest = line.partition(" ")
            if instruction == "COPY":
                self._copy(rest.split(), corestage)
            elif instruction == "ENV":
                self.env.update([(rest.partition("=")[0], rest.partition("=")[2])])
            elif instruction.isupper():
                self.settings[instruction] = rest
        self.user = int(self.settings["USER"].split(":")[0])

    def _copy(self, words: list[str], corestage: Path) -> None:
        *sources, target = words
        if sources[0] == "--from=build":
            files = [corestage if it == "/out/bin/corestage" else Path(it) for it in sources[1:]]
        else:
            files = [REPOSITORY / it for it in sources]
            patterns = (REPOSITORY / ".dockerignore").read_text().splitlines()
            context = {file for it in patterns if it[0] == "!" for file in REPOSITORY.glob(it[1:])}
            check(context.issuperset(files), f".dockerignore leaves out some of {sources}")
        place = self.root / target.replace("/usr/local/", "/local/").lstrip("/")
        (place if target.endswith("/") else place.parent).mkdir(parents=True, exist_ok=True)
        for file in files:
            shutil.copy(file, place)

    def words(self, instruction: str) -> list[str]:
        """The exec form of ENTRYPOINT, CMD or HEALTHCHECK."""
        text = self.settings[instruction]
        return list(json.loads(text[text.index("[") :]))


@dataclass
class Host:
    """A network namespace on the bridge."""

    name: str
    ip: str
    namespace: Path


@dataclass
class Mount:
    source: Path
    target: str
    read_only: bool = False


@dataclass
class Spec:
    command: Sequence[str]
    env: Mapping[str, str] = field(default_factory=dict)
    mounts: Sequence[Mount] = ()
    user: int | None = None
    read_only: bool = False
    seccomp: Path | None = None


class Engine:
    def __init__(self, corestage: Path, disk: Path) -> None:
        check(os.getpid() == 1, "start this through its script, which isolates it")
        os.umask(0o022)
        run("mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", "/run")
        # Only stores need a disk, for O_DIRECT.
        self.disk = disk
        self.scratch = scratch = Path("/run") / disk.name
        self.image = Image(corestage, scratch / "image")
        self.hosts_file = scratch / "hosts"
        self.hosts_file.touch()
        self.containers: list[Container] = []
        self._numbers = itertools.count(2)
        self._names = ""
        self.is_closing = False
        bridge = f"link add br0 type bridge\naddr add {GATEWAY}/24 dev br0\nlink set br0 up"
        # Without an address of its own, a bridge takes that of a port, which may go away.
        run("ip", "-batch", "-", feed=f"link set lo up\n{bridge}\n")
        run("ip", "link", "set", "br0", "address", "02:00:00:00:00:01")
        self.publish({})
        run("mount", "--bind", self.hosts_file, "/etc/hosts")

    def publish(self, names: Mapping[str, str]) -> None:
        """Sets the names that resolve. The file never shrinks, so no reader finds it empty."""
        lines = "".join(f"{ip} {name}\n" for name, ip in names.items())
        text = f"127.0.0.1 localhost\n{lines}".ljust(len(self._names), "\n")
        if text != self._names:
            self._names = text
            with self.hosts_file.open("r+") as file:
                file.write(text)

    def add_host(self, name: str) -> Host:
        """No address is given out twice."""
        number = next(self._numbers)
        namespace, ip = f"host{number}", f"192.0.2.{number}"
        outside = [
            f"netns add {namespace}",
            f"link add veth{number} type veth peer name eth0 netns {namespace}",
            f"link set veth{number} master br0 up",
        ]
        inside = [
            "link set lo up",
            f"addr add {ip}/24 dev eth0",
            "link set eth0 up",
            f"route add default via {GATEWAY}",
        ]
        run("ip", "-batch", "-", feed="\n".join(outside))
        run("ip", "-netns", namespace, "-batch", "-", feed="\n".join(inside))
        return Host(name, ip, Path("/run/netns") / namespace)

    def remove_host(self, host: Host) -> None:
        run("ip", "netns", "delete", host.namespace.name)

    def start(self, host: Host, spec: Spec) -> "Container":
        check(not self.is_closing, "the test is over")
        container = Container(self, host, spec, f"{host.name}.{next(self._numbers)}")
        self.containers.append(container)
        return container

    def show_logs(self) -> None:
        for container in self.containers:
            print(f"--- {container.id}", *container.log().splitlines()[-12:], sep="\n")

    def close(self) -> None:
        self.is_closing = True
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(Container.remove, self.containers))


class Container:
    def __init__(self, engine: Engine, host: Host, spec: Spec, name: str) -> None:
        self.id = f"{engine.scratch.name}.{name}"
        self._bundle = engine.scratch / "containers" / name
        self._runc = ("runc", "--root", str(engine.scratch / "runc"))
        root = self._bundle / "rootfs"
        shutil.copytree(engine.image.root, root, symlinks=True, copy_function=os.link)
        (self._bundle / "config.json").write_text(json.dumps(self._config(engine, host, spec)))
        with (self._bundle / "log").open("w") as log:
            self.process = subprocess.Popen(
                [*self._runc, "run", "--bundle", self._bundle, self.id],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    @staticmethod
    def _config(engine: Engine, host: Host, spec: Spec) -> dict[str, Any]:
        image = engine.image
        user = image.user if spec.user is None else spec.user
        binds = [
            Mount(Path("/usr"), "/usr", read_only=True),
            Mount(image.root / "local", "/usr/local", read_only=True),
            Mount(engine.hosts_file, "/etc/hosts", read_only=True),
            *spec.mounts,
        ]
        mounts: list[dict[str, Any]] = [
            {"destination": "/proc", "type": "proc", "source": "proc"},
            {"destination": "/dev", "type": "tmpfs", "source": "tmpfs", "options": ["mode=755"]},
            {"destination": "/sys", "type": "sysfs", "source": "sysfs", "options": ["ro"]},
        ]
        for bind in binds:
            options = ["bind", "ro" if bind.read_only else "rw"]
            source = str(bind.source)
            mounts.append({"destination": bind.target, "source": source, "options": options})
        namespaces = [{"type": kind} for kind in ("pid", "mount", "ipc", "uts")]
        return {
            "ociVersion": "1.0.2",
            "hostname": host.name,
            "root": {"path": "rootfs", "readonly": spec.read_only},
            "mounts": mounts,
            "process": {
                "args": list(spec.command),
                "cwd": image.settings["WORKDIR"],
                "env": [f"{name}={value}" for name, value in {**image.env, **spec.env}.items()],
                "user": {"uid": user, "gid": user},
                "capabilities": {},
                "noNewPrivileges": True,
            },
            "linux": {
                "namespaces": [*namespaces, {"type": "network", "path": str(host.namespace)}],
                "seccomp": spec.seccomp and json.loads(spec.seccomp.read_text()),
            },
        }

    def log(self) -> str:
        return (self._bundle / "log").read_text()

    def execute(self, *command: str) -> str:
        return run(*self._runc, "exec", self.id, *command)

    def signal(self, name: str) -> None:
        """Waits until the container can take the signal, unless it has ended."""

        def send() -> bool:
            return self.process.poll() is not None or not run(*self._runc, "kill", self.id, name)

        eventually(f"{self.id} to take a signal", send)

    def stop(self) -> None:
        self.signal("TERM")
        check(self.process.wait(PATIENCE) == 0, f"{self.id} did not stop cleanly")

    def remove(self) -> None:
        self.signal("KILL")
        self.process.wait(PATIENCE)


class Forwarder:
    """Passes each connection to one of the present targets, in turn."""

    def __init__(self, address: Address, targets: Callable[[], Iterable[Address]]) -> None:
        self._listener = socket.create_server(address)
        self._targets = targets
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            for turn in itertools.count():
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(client, turn), daemon=True).start()

    def _serve(self, client: socket.socket, turn: int) -> None:
        targets = sorted(self._targets())
        with client, contextlib.suppress(OSError):
            if targets:
                with socket.create_connection(targets[turn % len(targets)]) as server:
                    back = threading.Thread(target=self._copy, args=(server, client), daemon=True)
                    back.start()
                    self._copy(client, server)
                    back.join()

    @staticmethod
    def _copy(source: socket.socket, sink: socket.socket) -> None:
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(65536):
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)
