"""Checks the manual's pages against the source and their originals, and runs their commands."""

import argparse
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import backups
import procedures
import texts
from machine import Cluster
from pages import Block, Failure, Page

WITH_COMMANDS = (
    procedures.UPGRADING,
    procedures.SIZING,
    procedures.TROUBLESHOOTING,
    backups.BACKUP,
)
PROCEDURES = (*backups.ALL, *procedures.ALL)
TRANSLATED = (Page("README.zh-CN.md"), Page("docs/migrating.zh-CN.md"))


def check_texts() -> Iterator[str]:
    yield from texts.quoted_errors(procedures.TROUBLESHOOTING)
    for page in WITH_COMMANDS:
        yield from texts.links(page)
        yield from texts.response_codes(page)
        yield from texts.config_keys(page)
    for page in TRANSLATED:
        yield from texts.links(page)
        yield from texts.translation(page)


def check_commands(binary: Path) -> list[str]:
    scratch = Path(tempfile.mkdtemp(prefix="corestage-manual-"))

    def run(procedure: Callable[[Cluster], None]) -> set[Block]:
        with ExitStack() as cleanup:
            cluster = Cluster(binary, scratch / procedure.__name__, cleanup)
            procedure(cluster)
            return cluster.blocks_run

    unrun = {it for page in WITH_COMMANDS for it in page.blocks() if it.language != "text"}
    faults = []
    with ThreadPoolExecutor(len(PROCEDURES)) as pool:
        for name, job in [(it.__name__, pool.submit(run, it)) for it in PROCEDURES]:
            try:
                unrun -= job.result()
            except Failure as failure:
                faults.append(f"{name}, whose files are in {scratch / name}: {failure}")
    if faults:
        return faults
    shutil.rmtree(scratch)
    return sorted(f"{it.page}:{it.line}: no procedure runs this block" for it in unrun)


def main() -> int:
    parser = argparse.ArgumentParser(prog="tests/manual/run", description=__doc__)
    parser.add_argument("binary", type=Path, help="the corestage binary")
    binary = parser.parse_args().binary.resolve()
    if not binary.is_file():
        parser.error(f"there is no binary at {binary}")
    faults = [*check_texts(), *check_commands(binary)]
    for fault in faults:
        print("FAIL", fault)
    if not faults:
        print("ok: the manual's commands run, and its texts, links and translations agree")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
