"""Follows the pages as an operator would, and checks that the steps do what the pages say."""

import json
import re

from machine import Cluster, Machine, wait_until
from pages import Block, Page, code_spans, expect
from texts import CODE, pattern

UPGRADING = Page("docs/upgrading.md")
SIZING = Page("docs/sizing.md")
TROUBLESHOOTING = Page("docs/troubleshooting.md")


def steps(page: Page, heading: str) -> list[Block]:
    found = [it for it in page.blocks() if (it.heading, it.language) == (heading, "sh")]
    expect(found, f"{page.name} has no commands under {heading!r}")
    return found


def follow(machine: Machine, page: Page, heading: str) -> str:
    return "".join(machine.follow(block) for block in steps(page, heading))


def store_format(machine: Machine) -> object:
    return json.loads((machine.store / "manifest.json").read_text())["formatVersion"]


def bodies(machine: Machine) -> set[str]:
    return set(machine.shell("corestage tail Orders --no-follow --raw").splitlines())


def convert(group: list[Machine]) -> None:
    """Takes a group of format 1 through each step, on all its machines before the next step."""
    *changes, check = steps(UPGRADING, "From format 1 to format 2")
    for block in changes:
        for machine in group:
            machine.follow(block)
    for machine in group:
        machine.follow(check)
        expect(store_format(machine) == 2, "a start did not convert the store")


def restart_by(block: Block, machine: Machine) -> None:
    before = machine.broker
    machine.follow(block)
    expect(machine.broker is not before and machine.is_ready(), "no new broker is ready")


def lone_broker(cluster: Cluster) -> None:
    machine = Machine(cluster, "lone")
    machine.unpack_store("format-1.tar.gz")
    said = follow(machine, UPGRADING, "Before you begin")
    expect('"formatVersion": 1' in said and store_format(machine) == 1, "the format is not 1")
    convert([machine])
    earlier = bodies(machine)
    expect(earlier, "the converted store has no messages")

    machine.shell("corestage send Orders after-the-copy")
    restart_by(steps(UPGRADING, "One broker at a time")[0], machine)
    restart_by(steps(UPGRADING, "Within one format")[0], machine)
    expect(bodies(machine) == earlier | {"after-the-copy"}, "a restart changed the messages")

    stop, put_back, start, dump = steps(UPGRADING, "To format 1")
    machine.follow(stop)
    machine.follow(put_back)
    expect(store_format(machine) == 1, "the old version could not open what was put back")
    machine.follow(start)
    wait_until("the broker", machine.is_ready)
    expect(bodies(machine) == earlier, "the copy does not have the earlier messages alone")
    expect("after-the-copy" in machine.follow(dump), "the dump lacks the later message")


def master_and_slave(cluster: Cluster) -> None:
    master = Machine(cluster, "master", brokerRole="SYNC_MASTER", shardCount=1)
    slave = Machine(cluster, "slave", brokerRole="SLAVE", brokerId=1)
    for machine in (master, slave):
        machine.start()
        wait_until("a broker", machine.is_ready)
    master.shell("corestage send Orders before")
    install, status, _ = steps(UPGRADING, "One broker at a time")
    for machine in (slave, master):
        restart_by(install, machine)
        shown = machine.follow(status)
        expect(" master " in shown and " slave " in shown, f"a broker is missing:\n{shown}")
    expect(bodies(master) == {"before"}, "the upgrade changed the messages")
    slave.stop()
    expect_row(master.attempt("corestage send Orders unconfirmed"), "SLAVE_NOT_AVAILABLE")


def raft_group(cluster: Cluster) -> None:
    ids = ("n0", "n1", "n2")
    group = [Machine(cluster, it, enableDLegerCommitLog="true", dLegerSelfId=it) for it in ids]
    peers = ";".join(f"{it.root.name}-{it.replication}" for it in group)
    for machine in group:
        machine.configure(dLegerPeers=peers)
    # The fixture has the stores of two members, so the third joins empty once they are converted.
    for machine in group[:2]:
        machine.unpack_store(f"format-1-member-{machine.root.name}.tar.gz")
    convert(group[:2])
    group[2].start()
    wait_until("the third member", group[2].is_ready)
    wanted = bodies(group[0])
    expect("second leader" in wanted, "the converted group lacks its messages")

    install, status, members = steps(UPGRADING, "One broker at a time")
    wait_until("a leader", lambda: any(map(leads, group)))
    for machine in sorted(group, key=leads):
        listed = machine.follow(members)
        expect(all(it in listed for it in ids), f"a member is missing:\n{listed}")
        restart_by(install, machine)
        machine.follow(status)
        wanted.add(f"after-{machine.root.name}")
        machine.shell(f"corestage send Orders after-{machine.root.name}")
    expect(bodies(group[0]) == wanted, "the upgrade changed the messages")


def leads(member: Machine) -> bool:
    metrics = member.shell(f"curl -fsS http://{member.monitoring}/metrics")
    return 'role="leader"} 1' in metrics


def sizing(cluster: Cluster) -> None:
    machine = Machine(cluster, "sized", shardCount=4, coreCount=4, memoryBudgetBytes=2 << 30)
    machine.start()
    wait_until("the broker", machine.is_ready)
    (logged,) = (it.text for it in SIZING.blocks() if it.heading == "Memory")
    expect(logged in machine.log.read_text(), f"the broker did not log {logged!r}")
    loads = follow(machine, SIZING, "Cores and shards")
    expect(len(loads.splitlines()) == 4, f"there is not one load for each core:\n{loads}")

    count, body_bytes = 200, 1024
    (machine.root / "bodies").write_text(("x" * body_bytes + "\n") * count)
    machine.shell("corestage send Orders --file bodies --tag paid --key order-17")
    counters = follow(machine, SIZING, "Space")
    messages, stored = sorted(map(int, re.findall(r'"Orders".* (\d+)', counters)))
    planned = stored / messages + 100 - body_bytes
    expect(messages == count and planned <= 300, f"a message adds {planned} bytes to its body")
    expect("disk sync" in follow(machine, SIZING, "Checklist for production"), "no time of a sync")


def expect_row(result: tuple[int, str], words: str) -> None:
    """Checks that a command failed, and that the row with these words describes how."""
    status, output = result
    rows = [it for it in TROUBLESHOOTING.rows() if words in it.get("Code", "") + it.get("Text", "")]
    expect(status != 0 and len(rows) == 1, f"no failure, or no single row, for {words!r}")
    quotes, codes = code_spans(rows[0]["Text"]), CODE.findall(rows[0].get("Code", ""))
    has_text = not quotes or any(pattern(quote).search(output) for quote in quotes)
    has_code = not codes or any(f"{name} ({number})" in output for name, number in codes)
    expect(has_text and has_code, f"the row with {words!r} does not describe:\n{output}")


def troubleshooting(cluster: Cluster) -> None:
    machine = Machine(cluster, "troubled", shardCount=1, maxMessageSize=100)
    machine.start()
    wait_until("the broker", machine.is_ready)
    machine.shell("corestage send Orders wanted && corestage group create billing")
    machine.shell("corestage group reset billing --topic Orders --to start --yes")
    follow(machine, TROUBLESHOOTING, "First look")
    shown = follow(machine, TROUBLESHOOTING, "Messages do not arrive")
    expect("wanted" in shown and "COMMITTED" in shown, f"no message or no lag in:\n{shown}")
    names = set(re.findall(r"^\w+", follow(machine, TROUBLESHOOTING, "Sends are slow"), re.M))
    expect(len(names) == 3, f"the three metrics are not {names}")

    expect_row(machine.attempt(f"corestage send Orders {'x' * 101}"), "the body has")
    expect_row(machine.attempt("corestage send Orders late --delay 30d"), "the timer is")
    start = f"corestage broker -c {machine.config}"
    expect_row(machine.attempt(start), "cannot listen")
    expect_row(machine.attempt(f"corestage store verify {machine.store}"), "is locked")
    machine.stop()
    expect_row(machine.attempt(f"{start} --set shardCount=2"), "but shardCount")
    expect_row(machine.attempt(f"{start} --set aclEnabled=true"), "is no key")

    machine.configure(diskMinFreeBytes=1 << 60)
    machine.start()
    wait_until("the route", lambda: machine.attempt("corestage topic describe Orders")[0] == 0)
    expect_row(machine.attempt("corestage send Orders more"), "disk is full")


ALL = (raft_group, lone_broker, master_and_slave, sizing, troubleshooting)
