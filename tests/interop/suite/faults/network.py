"""Hosts in network namespaces, joined by a router that can drop or slow down their packets.

The runner itself moves into a new namespace, which is the router. Each other namespace is held by a
child that ends with the runner. So none of this shows on the machine or outlives the run.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from .. import processes
from ..cluster import Host
from ..peers import SetupError

# Packets from the first host to the second.
Route = tuple[Host, Host]

_OUTSIDE = "INTEROP_OUTER_NETWORK"
_NEEDS = {
    "ip": "iproute2",
    "unshare": "util-linux",
    "nsenter": "util-linux",
    "setpriv": "util-linux",
}
# Even after a kill -9 of the runner, no program stays to hold a namespace or a mount.
_MORTAL = ("setpriv", "--pdeathsig", "KILL")


def leave_the_machines_network(*more_arguments: str) -> None:
    """Starts this program again in an empty namespace, unless that has been done."""
    here = str(Path("/proc/self/ns/net").readlink())
    if os.environ.get(_OUTSIDE, here) != here:
        return
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    for program, package in _NEEDS.items():
        if shutil.which(program) is None:
            raise SetupError(f"the fault test needs `{program}`, from the package {package}")
    for unshare in (["unshare", "--net"], ["unshare", "--net", "--map-root-user"]):
        trial = [*unshare, "ip", "link", "add", "one", "type", "veth", "peer", "name", "other"]
        result = subprocess.run(trial, capture_output=True, text=True)
        if result.returncode == 0:
            os.environ[_OUTSIDE] = here
            os.execvp(unshare[0], [*unshare, sys.executable, *sys.orig_argv[1:], *more_arguments])
    raise SetupError(
        "the fault test cannot make a network namespace with a veth pair; run it as root, or allow "
        f"unprivileged user namespaces ({result.stderr.strip()})"
    )


class Network:
    def __init__(self) -> None:
        links = _run(["ip", "-oneline", "link", "show", "up"])
        if links:
            raise SetupError(f"this network namespace is in use, and stays untouched:\n{links}")
        _ip(["link set lo up"])
        Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
        self._hosts = 0
        self._cuts: list[Route] = []
        self._links: dict[str, str] = {}

    def add_host(self) -> Host:
        self._hosts += 1
        subnet, link = f"10.{77 + self._hosts // 256}.{self._hosts % 256}", f"host{self._hosts}"
        hold = ["unshare", "--net", "sh", "-c", "echo ready && exec cat"]
        holder = processes.spawn(hold, Path("/"), os.environ, subprocess.PIPE)
        assert holder.stdout is not None
        if (said := holder.stdout.readline()) != "ready\n":
            raise SetupError(f"cannot make a network namespace: {said}")
        host = Host(f"{subnet}.2", (*_MORTAL, "nsenter", f"--net=/proc/{holder.pid}/ns/net"))
        _ip(
            [
                f"link add {link} type veth peer name eth0 netns {holder.pid}",
                f"address add {subnet}.1/24 dev {link}",
                f"link set {link} up",
            ]
        )
        inside = [
            "link set lo up",
            f"address add {host.ip}/24 dev eth0",
            "link set eth0 up",
            f"route add default via {subnet}.1",
        ]
        _ip(inside, host.launcher)
        self._links[host.ip] = link
        return host

    def why_not_slow(self, host: Host) -> str | None:
        """Tries it on a host."""
        try:
            self.slow_down(host, 1000)
            self.speed_up(host)
        except (SetupError, FileNotFoundError) as error:
            return str(error).strip()
        return None

    def slow_down(self, host: Host, kilobits: int) -> None:
        """Limits the host's link each way. A packet queues for up to 0.3 s, or is dropped."""
        self._shape(host, "add", f"tbf rate {kilobits}kbit burst 4kb latency 300ms")

    def speed_up(self, host: Host) -> None:
        self._shape(host, "delete", "")

    def cut(self, paths: Iterable[Route]) -> None:
        """Drops packets without a word to either side. A path that is cut twice needs two mends."""
        self._set([*self._cuts, *paths])

    def mend(self, paths: Iterable[Route]) -> None:
        cuts = self._cuts.copy()
        for path in paths:
            cuts.remove(path)
        self._set(cuts)

    def _shape(self, host: Host, verb: str, how: str) -> None:
        for launcher, link in (((), self._links[host.ip]), (host.launcher, "eth0")):
            _run([*launcher, "tc", "qdisc", verb, "dev", link, "root", *how.split()])

    def _set(self, cuts: list[Route]) -> None:
        old, new = set(self._cuts), set(cuts)
        _ip(
            f"rule {verb} from {source.ip} to {target.ip} priority 100 blackhole"
            for verb, paths in (("add", new - old), ("delete", old - new))
            for source, target in paths
        )
        self._cuts = cuts


def _ip(commands: Iterable[str], launcher: Sequence[str] = ()) -> None:
    _run([*launcher, "ip", "-batch", "-"], "".join(f"{command}\n" for command in commands))


def _run(command: Sequence[str], script: str = "") -> str:
    result = subprocess.run(command, input=script, capture_output=True, text=True)
    if result.returncode != 0:
        raise SetupError(f"`{' '.join(command)}` failed: {result.stderr.strip()}\n{script}")
    return result.stdout
