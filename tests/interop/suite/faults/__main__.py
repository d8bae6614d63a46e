"""Runs a Raft group under random faults and the Java client's load, and checks it."""

import argparse
import random
import shutil
import signal
import sys
from collections import Counter, defaultdict
from pathlib import Path

from .. import peers, standalone
from ..peers import SetupError
from . import history, network, schedule
from .load import Load, StallError
from .play import play
from .schedule import Kind, Round
from .site import Site


def parse_arguments() -> argparse.Namespace:
    parser = standalone.parser("tests/interop/faults", __doc__)
    parser.add_argument("--faults", type=standalone.positive, default=200, help="default: 200")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="default: random")
    parser.add_argument("--client", choices=("java4", "java5"), default="java4")
    parser.add_argument(
        "--pace",
        type=standalone.positive,
        default=30,
        metavar="MILLISECONDS",
        help="the pause between two sends to a queue; raise it for several runs at once",
    )
    parser.add_argument(
        "--without",
        action="append",
        default=[],
        choices=[kind.name.lower() for kind in Kind],
        metavar="KIND",
        help="leave out this kind of fault; may be repeated: %(choices)s",
    )
    parser.add_argument(
        "--sabotage",
        action="store_true",
        help="end by putting back older copies of all the stores, which the check must notice",
    )
    return parser.parse_args()


def sabotage(site: Site, load: Load) -> None:
    group = site.group
    stores = [site.store(member) for member in group.brokers]
    for restores in (False, True):
        for member in group.brokers:
            group.stop(member, signal.SIGKILL)
        for member, store in zip(group.brokers, stores, strict=True):
            if restores:
                shutil.rmtree(store)
                store.with_name("older").rename(store)
            else:
                shutil.copytree(store, store.with_name("older"))
            group.start(member)
        load.await_progress("after a restart of every member")


def judge(load: Load, has_stalled: bool) -> bool:
    print(load.summary())
    replicas = load.replicas
    found: defaultdict[str, list[str]] = defaultdict(list)
    for promise, instance in history.breaches(load.history, replicas):
        found[promise].append(instance)
    for promise, instances in found.items():
        print(f"FAIL {promise}, {len(instances)} times; first: {instances[0]}")
    if has_stalled:
        print(f"FAIL the run ended early, with {len(found) or 'no'} promises broken until then")
        return False
    if not found and (missed := history.blind_spots(load.history, replicas)):
        print(f"FAIL the check overlooks forged histories: {', '.join(missed)}")
        return False
    if not found:
        print("ok: every promise was kept, and the check noticed a forged breach of each")
    return not found


def endure(site: Site, load: Load, rounds: list[Round], is_sabotaged: bool) -> bool:
    """Says whether the group kept working. Either way, no fault is left in place."""
    played: Counter[Kind] = Counter()
    changes = 0
    try:
        load.await_progress("at the start")
        for round_ in rounds:
            leader = site.group.await_master()
            play(site, load, round_)
            played.update(fault.kind for fault in round_.faults)
            changes += site.group.await_master() is not leader
        if is_sabotaged:
            sabotage(site, load)
        else:
            load.await_every_kind()
        return True
    except (StallError, SetupError) as stall:
        print(f"FAIL {stall}", flush=True)
        for member in site.group.brokers:
            if not member.is_running():
                site.group.start(member)
                site.group.expect_exit(member)
        return False
    finally:
        for kind, count in played.most_common():
            print(f"{count:4} {kind.value}")
        print(f"{played.total()} faults; the leader changed in {changes} rounds", flush=True)


def run(arguments: argparse.Namespace, scratch: Path) -> bool:
    print(f"seed {arguments.seed}", flush=True)
    site = Site(scratch, arguments.corestage)
    impossible = site.impossible()
    for kind, reason in impossible.items():
        print(f"skip {kind.value}: {reason}")
    unwanted = {Kind[name.upper()] for name in arguments.without}
    if unwanted & {Kind.ADD, Kind.REMOVE}:
        unwanted |= {Kind.ADD, Kind.REMOVE}
    if not (kinds := set(Kind) - unwanted - impossible.keys()):
        raise SetupError("no kind of fault is left")
    rounds = list(schedule.rounds(arguments.seed, arguments.faults, kinds))
    with site.running():
        load = Load(site.group, site.clients, arguments.client, arguments.pace)
        has_endured = endure(site, load, rounds, arguments.sabotage)
        load.finish()
        return judge(load, not has_endured)


def main() -> int:
    arguments = parse_arguments()

    def prepare() -> None:
        # Maven and Cargo need the machine's network.
        peers.java(arguments.client, Path())
        network.leave_the_machines_network(f"--corestage={arguments.corestage}")

    return standalone.main(arguments, run, prepare)


if __name__ == "__main__":
    sys.exit(main())
