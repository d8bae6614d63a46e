"""What the commands beside `run` share: the choice of binary, a scratch directory, and the end."""

import argparse
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from . import peers, processes
from .peers import SetupError


def parser(command: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=command, description=description)
    parser.add_argument(
        "--corestage", type=Path, metavar="BINARY", help="default: build the release binary"
    )
    parser.add_argument("--keep", action="store_true", help="keep logs and stores after a pass too")
    return parser


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return number


def main(
    arguments: argparse.Namespace,
    run: Callable[[argparse.Namespace, Path], bool],
    prepare: Callable[[], None] = lambda: None,
) -> int:
    """Gives the exit status. `run` says whether it passed."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    scratch, passed = None, False
    try:
        if not getattr(arguments, "apache", False):
            arguments.corestage = (arguments.corestage or peers.corestage_release()).resolve()
            if not arguments.corestage.is_file():
                raise SetupError(f"there is no binary at {arguments.corestage}")
        prepare()
        scratch = Path(tempfile.mkdtemp(prefix="corestage-interop-"))
        passed = run(arguments, scratch)
        return 0 if passed else 1
    except SetupError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    finally:
        processes.kill_all()
        if scratch and passed and not arguments.keep:
            shutil.rmtree(scratch)
        elif scratch:
            print(f"Logs and stores are in {scratch}")
