"""Runs Apache's real clients against Corestage, or against Apache RocketMQ itself."""

import argparse
import os
import shutil
import signal
import sys
import tempfile
import textwrap
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from pathlib import Path

from . import peers, plan, processes
from .clients import Client, Outcome
from .cluster import Apache, Corestage
from .differences import why_apache_fails
from .peers import SetupError
from .plan import Stage

# Sized for two cores: more would starve the clients' fixed timeouts.
STAGES_AT_ONCE = 2
CLIENTS_AT_ONCE = 2
# Even a stage that mostly waits is busy while its programs start.
WAITERS_AT_ONCE = 2

Work = Mapping[Client, Sequence[str]]


class Report:
    """Prints each outcome as it arrives, from any thread."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._lock = threading.Lock()

    def outcome(self, place: str, outcome: Outcome) -> None:
        line = f"{place}/{outcome.scenario} ({outcome.seconds:.1f} s)"
        if outcome.passed:
            self.add("ok", line)
        else:
            detail = textwrap.indent(textwrap.dedent(outcome.detail).rstrip(), "       ")
            self.add("FAIL", f"{line}\n{detail}")

    def add(self, verdict: str, text: str) -> None:
        with self._lock:
            self.counts[verdict] += 1
            print(f"{verdict:4} {text}", flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tests/interop/run", description=__doc__)
    server = parser.add_mutually_exclusive_group()
    server.add_argument("--apache", action="store_true", help="test Apache RocketMQ 4.9.4")
    server.add_argument(
        "--corestage", type=Path, metavar="BINARY", help="default: build the release binary"
    )
    for option in ("stage", "client", "scenario"):
        parser.add_argument(
            f"--{option}",
            action="append",
            metavar="PATTERN",
            help=f"run only this {option}; takes wildcards and may be repeated",
        )
    parser.add_argument("--no-skip", action="store_true", help="also run what Apache should fail")
    parser.add_argument("--list", action="store_true", help="print stage/client/scenario and stop")
    parser.add_argument("--keep", action="store_true", help="keep logs and stores after a pass too")
    return parser.parse_args()


def select(
    arguments: argparse.Namespace, stages: Sequence[Stage], scratch: Path, report: Report
) -> list[tuple[Stage, Work]]:
    def matches(name: str, patterns: Sequence[str] | None) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in patterns or ["*"])

    stages = [stage for stage in stages if matches(stage.name, arguments.stage)]
    needed = [c for c in plan.CLIENTS if any(c in stage.clients for stage in stages)]
    offered = {c: c.scenarios(scratch) for c in needed if matches(c.name, arguments.client)}
    selected: list[tuple[Stage, Work]] = []
    for stage in stages:
        skipping = isinstance(stage.broker, Apache) and not arguments.no_skip
        work: dict[Client, list[str]] = {}
        for client, choice in stage.clients.items():
            for scenario in offered.get(client, []):
                if not (choice(scenario) and matches(scenario, arguments.scenario)):
                    continue
                if skipping and (reason := why_apache_fails(client.name, scenario)):
                    report.add("skip", f"{stage.name}/{client.name}/{scenario}: {reason}")
                else:
                    work.setdefault(client, []).append(scenario)
        if work:
            selected.append((stage, work))
    if not selected:
        raise SetupError("nothing to run; --list shows the stages, clients and scenarios")
    return selected


def run_stage(stage: Stage, work: Work, scratch: Path, report: Report) -> None:
    def run_client(client: Client) -> None:
        for outcome in client.run(cluster, work[client]):
            report.outcome(f"{stage.name}/{client.name}", outcome)

    cluster = stage.layout(scratch / stage.name, stage.namesrv, stage.broker, stage.broker_settings)
    if stage.tls:
        cluster.enforce_tls()
    if stage.acl:
        cluster.enforce_acl()
    try:
        with cluster, ThreadPoolExecutor(CLIENTS_AT_ONCE) as pool:
            list(pool.map(run_client, work))
    except SetupError as error:
        report.outcome(stage.name, Outcome("servers", False, detail=str(error)))


def run(arguments: argparse.Namespace, scratch: Path, report: Report) -> None:
    if arguments.apache:
        stages = plan.stages(Apache())
    else:
        binary = arguments.corestage or peers.corestage_release()
        if not binary.is_file():
            raise SetupError(f"there is no binary at {binary}")
        os.environ["INTEROP_CORESTAGE"] = str(binary.resolve())
        stages = plan.stages(Corestage(binary.resolve()))
    selected = select(arguments, stages, scratch, report)
    if arguments.list:
        for stage, work in selected:
            for client, scenarios in work.items():
                print(*(f"{stage.name}/{client.name}/{name}" for name in scenarios), sep="\n")
        return
    with ThreadPoolExecutor(STAGES_AT_ONCE) as pool, ThreadPoolExecutor(WAITERS_AT_ONCE) as beside:
        try:
            jobs = [
                (beside if stage.mostly_waits else pool).submit(
                    run_stage, stage, work, scratch, report
                )
                for stage, work in selected
            ]
            for job in jobs:
                job.result()
        finally:
            processes.kill_all()


def main() -> int:
    arguments = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    scratch = Path(tempfile.mkdtemp(prefix="corestage-interop-"))
    report = Report()
    try:
        run(arguments, scratch, report)
    except SetupError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    finally:
        if arguments.keep or report.counts["FAIL"]:
            print(f"Logs and stores are in {scratch}")
        else:
            shutil.rmtree(scratch)
    if not arguments.list:
        print(f"{report.counts['ok']} passed, {report.counts['FAIL']} failed")
    return 1 if report.counts["FAIL"] else 0


if __name__ == "__main__":
    sys.exit(main())
