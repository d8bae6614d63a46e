"""The lines of the result, and the targets that they are held to."""

import math
from collections.abc import Mapping

from .application import ORDERED, PLAIN
from .events import Event
from .outage import Outage

_LINE = "{:<16}{:<7}{:>13}{:>16}{:>16}{:>16}  {}"

HEADING = "\n".join(
    (
        "Each pair is plain / ordered. Times are the longest, in seconds.",
        _LINE.format(
            "event", "client", "failed sends", "producer gap", "consumer gap", "ack to push", ""
        ).rstrip(),
    )
)


def misses(event: Event | None, outages: Mapping[str, Outage]) -> list[str]:
    """With no event, the gaps are only the machine's noise and are not judged."""
    both = outages.values()
    longest = event.gap_seconds_max if event else math.inf
    is_planned = event is None or event.is_planned
    checks = {
        "failed sends": is_planned and any(it.failures for it in both),
        "producer gap": any(it.producer_gap > longest for it in both),
        "consumer gap": any(it.consumer_gap > longest for it in both),
        "undelivered": any(it.delay == math.inf for it in both),
        "order": outages[ORDERED].overtaken > 0,
    }
    return [name for name, is_missed in checks.items() if is_missed]


def line(label: str, client: str, outages: Mapping[str, Outage], missed: list[str]) -> str:
    plain, ordered = outages[PLAIN], outages[ORDERED]
    causes = (plain.failures + ordered.failures).most_common()
    notes = [f"MISSED: {', '.join(missed)}"] if missed else []
    notes += [", ".join(f"{count} {cause}" for cause, count in causes)] if causes else []
    return _LINE.format(
        label,
        client,
        f"{plain.failures.total()} / {ordered.failures.total()}",
        f"{plain.producer_gap:.2f} / {ordered.producer_gap:.2f}",
        f"{plain.consumer_gap:.2f} / {ordered.consumer_gap:.2f}",
        f"{plain.delay:.2f} / {ordered.delay:.2f}",
        "; ".join(notes),
    ).rstrip()
