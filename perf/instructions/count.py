"""Counts a broker's instructions and allocations, and holds the counts against their limits."""

import argparse
import platform
import shutil
import signal
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from paths import PATHS, median
from wire import Failure

# Room for another version of the compiler or of the C library.
HEADROOM_PERCENT = 8
# For 1,000 messages. It is half of what one more allocation for each message would add.
HEADROOM_ALLOCATIONS = 500
LIMITS = Path(__file__).with_name(f"limits-{platform.machine()}.txt")
UPDATE = "perf/instructions/run --update"


class Limit(NamedTuple):
    instructions: int
    allocations: int


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("--binary", type=Path, required=True)
    parser.add_argument("--scratch", type=Path, required=True)
    parser.add_argument("--profiles", type=Path, required=True)
    parser.add_argument("--update", action="store_true")
    parser.add_argument("paths", nargs="*")
    options = parser.parse_args()

    limits = read_limits()
    names = options.paths or list(PATHS)
    for name in names:
        if name not in PATHS:
            raise Failure(f"there is no path {name}; there are {', '.join(PATHS)}")
    for name in PATHS:
        if name not in limits and not options.update:
            raise Failure(f"{LIMITS} has no limit for {name}; set it with {UPDATE}")

    options.profiles.mkdir(parents=True, exist_ok=True)
    is_over = False
    for name in names:
        with tempfile.TemporaryDirectory(dir=options.scratch) as home:
            rounds = sorted(PATHS[name](options.binary.resolve(), Path(home).resolve()))
            middle = median(rounds)
            shutil.copy(middle.profile, options.profiles / f"{name}.callgrind")
        counted, allocations = middle.instructions, min(it.allocations for it in rounds)
        if options.update:
            limits[name] = Limit(
                counted * (100 + HEADROOM_PERCENT) // 100, allocations + HEADROOM_ALLOCATIONS
            )
        limit = limits[name]
        is_path_over = counted > limit.instructions or allocations > limit.allocations
        is_over |= is_path_over
        print(
            f"{name:<21} {counted:6} instructions"
            f" (rounds {rounds[0].instructions} to {rounds[-1].instructions},"
            f" limit {limit.instructions}) and {allocations / 1000:.2f} allocations"
            f" (limit {limit.allocations / 1000:.2f}) for each message:"
            f" {verdict(is_path_over, counted, limit.instructions)}",
            flush=True,
        )
    if options.update:
        rows = ((name, *limits[name]) for name in PATHS if name in limits)
        LIMITS.write_text("".join(" ".join(map(str, row)) + "\n" for row in rows))
    return int(is_over)


def read_limits() -> dict[str, Limit]:
    limits = {}
    for line in LIMITS.read_text().splitlines() if LIMITS.exists() else []:
        name, *numbers = line.split(" ")
        if len(numbers) != len(Limit._fields) or not all(map(str.isdecimal, numbers)):
            raise Failure(f"{LIMITS} has the line {line!r}, which is not a path and two numbers")
        limits[name] = Limit(*map(int, numbers))
    return limits


def verdict(is_over: bool, counted: int, limit: int) -> str:
    if is_over:
        return f"OVER; if that is meant, run {UPDATE}"
    if counted * (100 + 3 * HEADROOM_PERCENT) // 100 < limit:
        return f"ok, and far below; keep the gain with {UPDATE}"
    return "ok"


if __name__ == "__main__":
    # Leaving by an exception ends the broker too.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        sys.exit(main())
    except (Failure, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
