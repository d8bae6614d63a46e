"""Runs scenarios side by side, and talks to the suite's runner as `suite/clients.py` describes."""

import os
import sys
import textwrap
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

_output = threading.Lock()


def order(*words: object) -> None:
    """Returns once the runner has done this step, which the stage's layout knows."""
    with _output:
        print("=== ORDER", *words, flush=True)
        sys.stdin.readline()


def run(names: Sequence[str], scenario: Callable[[str], None]) -> None:
    def report(name: str) -> None:
        start, failure = time.monotonic(), ""
        try:
            scenario(name)
        except Exception:
            failure = textwrap.indent(traceback.format_exc(), "    ")
        verdict = f"{'FAIL' if failure else 'PASS'}: {name} ({time.monotonic() - start:.2f}s)"
        with _output:
            print(f"=== NAME {name}\n{failure}--- {verdict}", flush=True)

    with ThreadPoolExecutor(len(names)) as pool:
        list(pool.map(report, names))
    # The clients' threads are not daemons.
    os._exit(0)
