"""Follows the page on backups, with a directory and with S3."""

import dataclasses
import json
import time

import s3
from machine import Cluster, Machine, wait_until
from pages import Page, expect
from procedures import bodies, follow, steps

BACKUP = Page("docs/backup.md")
BUCKET = "s3://backups/broker-a"


def started(machine: Machine) -> Machine:
    machine.start()
    wait_until("the broker", machine.is_ready)
    return machine


def directory(cluster: Cluster) -> None:
    machine = started(Machine(cluster, "broker"))
    machine.shell("corestage send Orders kept")
    follow(machine, BACKUP, "Take a backup")
    expect(": sound" in follow(machine, BACKUP, "Look after the backups"), "nothing was verified")
    machine.shell("corestage send Orders lost")
    follow(machine, BACKUP, "Restore")
    expect(bodies(started(machine)) == {"kept"}, "the restored store is not the backup's")

    machine.shell("corestage send Orders later")
    moment = time.time_ns() // 1_000_000
    machine.shell("corestage topic delete Orders --yes")
    (block,) = steps(BACKUP, "Go back to an earlier moment")
    machine.follow(dataclasses.replace(block, text=block.text.replace("10m", str(moment))))
    cluster.blocks_run.add(block)
    expect(bodies(started(machine)) == {"kept", "later"}, "the deleted topic is not back")


def bucket(cluster: Cluster) -> None:
    proxy, machine = s3.start(cluster, "backups"), Machine(cluster, "broker", shardCount=1)
    # A segment of this size takes two parts.
    machine.configure(mappedFileSizeCommitLog=10 << 20)
    (machine.root / "bodies").write_text("".join(f"{it:1000000}\n" for it in range(12)))
    started(machine).shell("corestage send Orders --file bodies")
    follow(machine, BACKUP, "S3")
    machine.shell("corestage send Orders last")
    sent = bodies(machine)
    machine.stop()
    said = machine.shell(f"corestage backup -c {machine.config} --to {BUCKET} --json")
    again = json.loads(said.splitlines()[-1])
    expect(again["copiedBytes"] < 100_000 < 12_000_000 < again["bytes"], f"it copied {again}")
    said = machine.shell(f"corestage backup prune --from {BUCKET} --keep 1")
    expect("Deleted 1 backup" in said, said)

    other = Machine(cluster, "other")
    other.shell(f"corestage restore -c {other.config} --from {BUCKET}")
    expect(len(sent) == 13 and bodies(started(other)) == sent, "the restored store differs")
    expect(len(proxy.faults) == 3, f"the only faults were {proxy.faults}")
    cluster.environment["AWS_SECRET_ACCESS_KEY"] = "a-wrong-secret"
    status, said = other.attempt(f"corestage backup verify --from {BUCKET}")
    expect(status == 1 and "SignatureDoesNotMatch" in said, said)


ALL = (directory, bucket)
