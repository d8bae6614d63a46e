"""One round of faults, and what the group owes during it and after it."""

import time
from contextlib import ExitStack, suppress

from .. import raft
from ..cluster import Server
from ..peers import SetupError
from .load import Load
from .schedule import Kind, Round
from .site import Site, words

_COMMANDS = {Kind.LEAD, Kind.ADD, Kind.REMOVE}
# After the other faults have ended. A change that takes longer is asked for again.
_COMMAND_SECONDS = 30


def play(site: Site, load: Load, round_: Round) -> None:
    group = site.group
    if round_.demands_progress and round_.faults[0].kind in _COMMANDS:
        load.await_condition("the group did not become whole", group.is_whole)
    first = group.brokers.index(group.await_master())
    members = group.brokers[first:] + group.brokers[:first]
    with ExitStack() as faults:
        for fault in round_.faults:
            if fault.kind == Kind.ADD:
                members.append(site.recruit())
                load.follow_members()
            victim = members[fault.victim]
            print(f"{time.strftime('%T', time.gmtime())} {fault}, {raft.name(victim)}", flush=True)
            faults.enter_context(site.suffering(fault, victim))
            time.sleep(fault.seconds)
        if round_.demands_progress:
            _demand_progress(site, load, round_, members)
    # Among other faults a command may fail.
    while site.commands:
        with suppress(SetupError):
            raft.require_success(site.commands.pop(), _COMMAND_SECONDS)
    for fault in round_.faults:
        if fault.kind in (Kind.ADD, Kind.REMOVE):
            _complete(site, load, fault.kind, members[fault.victim])
    load.await_progress("after the faults had ended")


def _demand_progress(site: Site, load: Load, round_: Round, members: list[Server]) -> None:
    (fault,) = round_.faults
    while site.commands:
        raft.require_success(site.commands.pop())
    if fault.deposes:
        heirs = [members[fault.victim]] if fault.kind == Kind.LEAD else members[1:]
        load.await_condition(
            f"none of {', '.join(map(raft.name, heirs))} was routed as the master",
            lambda: site.group.master() in heirs,
        )
    load.await_progress("with a majority at work")


def _complete(site: Site, load: Load, kind: Kind, member: Server) -> None:
    """Asks for a change again until the group has made it, as an operator would."""
    group = site.group
    wanted = {raft.name(it) for it in group.brokers if kind == Kind.ADD or it is not member}

    def is_made() -> bool:
        try:
            roles = group.roles()
            if roles.keys() == wanted and "learner" not in roles.values():
                return True
            group.command(*words(kind, member))
        except SetupError as refusal:
            print(f"  {str(refusal).splitlines()[-1]}", flush=True)
            time.sleep(0.5)
        return False

    load.await_condition(f"the {kind.value} of {raft.name(member)} was not completed", is_made)
    if kind == Kind.REMOVE:
        load.await_condition(
            f"the removed {raft.name(member)} did not end", lambda: not member.is_running()
        )
        site.dismiss(member)
        load.follow_members()
