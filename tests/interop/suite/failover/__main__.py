"""Measures what applications on default settings see of events in a Raft group on loopback."""

import argparse
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from .. import standalone
from ..balancer import BalancedGroup
from ..cluster import Apache, Corestage, free_port
from ..peers import SetupError
from ..raft import DLedgerGroup, RaftGroup
from . import table
from .application import Application
from .events import EVENTS, Event

_CLIENTS = ("java4", "java5", "sdk")
# A client renews its routes and heartbeats every 30 s, and its queue locks last as long. So harm
# can begin that long after its cause.
_AFTERMATH_SECONDS = 32
# After a member's exit or start.
_LEAST_AFTERMATH_SECONDS = 2
_CALM_SECONDS = 8
# It outlasts the time for which a message is invisible if the answer to its pop is lost.
_DELIVERY_SECONDS = 75
_WARM_UP_SECONDS = 120


def parse_arguments() -> argparse.Namespace:
    parser = standalone.parser("tests/interop/failover", __doc__)
    parser.add_argument("events", nargs="+", choices=EVENTS, metavar="EVENT", help="%(choices)s")
    parser.add_argument("--times", type=standalone.positive, default=1, help="default: 1")
    parser.add_argument(
        "--client", action="append", choices=_CLIENTS, help="may be repeated; default: all"
    )
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument(
        "--proxy",
        action="store_true",
        help="put a TCP proxy before the group as its stable address; `gone` always has one",
    )
    kind.add_argument(
        "--apache",
        action="store_true",
        help="run Apache's DLedger, which has no stable address and no gRPC, and judge nothing",
    )
    return parser.parse_args()


class Session:
    """One group and its applications, through any number of events."""

    def __init__(self, arguments: argparse.Namespace, home: Path, has_proxy: bool) -> None:
        self.has_missed = False
        self._is_judged = not arguments.apache
        self._clients = [
            it
            for it in _CLIENTS
            if it in (arguments.client or _CLIENTS)
            if not (arguments.apache and it == "sdk")
        ]
        if not self._clients:
            raise SetupError("Apache's broker has no gRPC port")
        self._suffix = ", proxy" if has_proxy else ""
        self._applications: list[Application] = []
        if arguments.apache:
            self._group = DLedgerGroup(home, Apache(), Apache(), {})
        else:
            server = Corestage(arguments.corestage)
            layout = BalancedGroup if has_proxy else RaftGroup
            self._group = layout(home, server, server, {"grpcServerPort": str(free_port())})

    def run(self, events: Sequence[str]) -> None:
        with self._group, ExitStack() as stack:
            self._group.await_whole()
            environment = self._group.environment()
            if isinstance(self._group, RaftGroup):
                environment["INTEROP_GRPC_ADDR"] = self._group.grpc_endpoints()
            for client in self._clients:
                self._applications.append(Application(self._group, client, environment))
                stack.callback(self._applications[-1].stop)
            self._await_calm()
            start = time.time()
            self._watch("calm", None, start, start + _CALM_SECONDS)
            for name in events:
                self._await_calm()
                start = time.time()
                with EVENTS[name].happen(self._group) as struck:
                    end = max(struck + _AFTERMATH_SECONDS, time.time() + _LEAST_AFTERMATH_SECONDS)
                    self._watch(name, EVENTS[name], start, end)

    def _await_calm(self) -> None:
        self._group.await_whole()

        def all_work() -> bool:
            now = time.time()
            return _wait(3, lambda: self._have_delivered(now, now))

        if not _wait(_WARM_UP_SECONDS, all_work):
            raise SetupError(f"the clients did not all work within {_WARM_UP_SECONDS} s")

    def _watch(self, name: str, event: Event | None, start: float, end: float) -> None:
        time.sleep(max(0, end - time.time()))
        _wait(_DELIVERY_SECONDS, lambda: self._have_delivered(start, end))
        self._group.require_running()
        label = name + self._suffix
        for application in self._applications:
            outages = application.outages(start, end)
            missed = table.misses(event, outages) if self._is_judged else []
            self.has_missed |= bool(missed)
            print(table.line(label, application.client, outages, missed), flush=True)
        with (self._group.home / "events.log").open("a") as log:
            print(name, round(start * 1000), round(end * 1000), file=log)

    def _have_delivered(self, start: float, end: float) -> bool:
        return all(it.has_delivered(start, end) for it in self._applications)


def run(arguments: argparse.Namespace, scratch: Path) -> bool:
    # Whether a group has a stable address is part of its config, so each way has its own group.
    plans: dict[bool, list[str]] = {}
    for name in arguments.events:
        if arguments.apache and not EVENTS[name].is_in_apache:
            print(f"skip {name}: Apache's broker has no command for it")
        else:
            has_proxy = arguments.proxy or (name == "gone" and not arguments.apache)
            plans.setdefault(has_proxy, []).append(name)
    print(table.HEADING, flush=True)
    has_missed = False
    for has_proxy, events in plans.items():
        session = Session(arguments, scratch / ("proxied" if has_proxy else "direct"), has_proxy)
        session.run(events * arguments.times)
        has_missed |= session.has_missed
    return not has_missed


def _wait(seconds: float, ready: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + seconds
    while not (is_ready := ready()) and time.monotonic() < deadline:
        time.sleep(0.2)
    return is_ready


if __name__ == "__main__":
    sys.exit(standalone.main(parse_arguments(), run))
