"""Child processes. None outlives the runner, whichever thread started it."""

import subprocess
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

from .peers import SetupError

_lock = threading.Lock()
_children: list[subprocess.Popen[str]] = []
_closed = threading.Event()


def spawn(
    command: Sequence[str], directory: Path, environment: Mapping[str, str], output: IO[str] | int
) -> subprocess.Popen[str]:
    """Starts a child with a pipe for its input, and both of its outputs going to `output`."""
    with _lock:
        if _closed.is_set():
            raise SetupError("the runner is stopping")
        child = subprocess.Popen(
            command,
            cwd=directory,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        )
        _children.append(child)
        return child


def kill_all() -> None:
    """Ends every child, and refuses new ones."""
    with _lock:
        _closed.set()
        for child in _children:
            child.kill()
            child.wait()
