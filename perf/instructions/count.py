"""Counts a broker's instructions for each message, and holds the counts against their limits."""

import argparse
import platform
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from paths import PATHS, median
from wire import Failure

# Room for another version of the compiler or of the C library.
HEADROOM_PERCENT = 8
LIMITS = Path(__file__).with_name(f"limits-{platform.machine()}.txt")
UPDATE = "perf/instructions/run --update"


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
        if name not in limits and not options.update:
            raise Failure(f"{LIMITS} has no limit for {name}; set it with {UPDATE}")

    options.profiles.mkdir(parents=True, exist_ok=True)
    is_over = False
    for name in names:
        with tempfile.TemporaryDirectory(dir=options.scratch) as home:
            rounds = sorted(PATHS[name](options.binary.resolve(), Path(home).resolve()))
            middle = median(rounds)
            shutil.copy(middle.profile, options.profiles / f"{name}.callgrind")
        counted = middle.instructions
        if options.update:
            limits[name] = counted * (100 + HEADROOM_PERCENT) // 100
        is_over |= counted > limits[name]
        print(
            f"{name:<15} {counted:6} instructions for each message"
            f" (rounds {rounds[0].instructions} to {rounds[-1].instructions}),"
            f" limit {limits[name]:6}: {verdict(counted, limits[name])}",
            flush=True,
        )
    if options.update:
        LIMITS.write_text("".join(f"{name} {limits[name]}\n" for name in PATHS if name in limits))
    return int(is_over)


def read_limits() -> dict[str, int]:
    limits = {}
    for line in LIMITS.read_text().splitlines() if LIMITS.exists() else []:
        name, _, limit = line.partition(" ")
        if not limit.isdecimal():
            raise Failure(f"{LIMITS} has the line {line!r}, which is not a path and a number")
        limits[name] = int(limit)
    return limits


def verdict(counted: int, limit: int) -> str:
    if counted > limit:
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
