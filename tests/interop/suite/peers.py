"""Fetches and builds the programs that the suite runs.

Every product goes under target/, but for Node's packages, which must lie beside their users.
"""

import functools
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

SUITE = Path(__file__).resolve().parents[1]
REPOSITORY = SUITE.parents[1]
PRODUCTS = REPOSITORY / "target" / "interop"

# These JVMs are short-lived and share few cores: start fast, stay small.
LEAN_JVM = ("-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData", "-Xmx512m")


class SetupError(Exception):
    """Something that the scenarios need could not be built or started."""


def java(module: str, home: Path, *options: str) -> list[str]:
    """The command, up to the main class, of a JVM on one Maven module.

    Apache's code keeps its logs, offsets and default stores under `home`.
    """
    _build_java()
    libraries = (PRODUCTS / module / "classpath").read_text()
    classpath = f"{PRODUCTS / module / 'classes'}:{libraries}"
    return ["java", *LEAN_JVM, f"-Duser.home={home}", *options, "-cp", classpath]


@functools.cache
def go_tests() -> Path:
    """The Go scenarios as a test binary."""
    binary = PRODUCTS / "go.test"
    _build(["go", "test", "-c", "-o", str(binary)], SUITE / "go")
    return binary


@functools.cache
def python_sdk() -> Path:
    """The interpreter of an environment that has the Python SDK."""
    home = PRODUCTS / "python"
    pins = SUITE / "python" / "requirements.txt"
    installed = home / pins.name
    if not installed.exists() or installed.read_text() != pins.read_text():
        _build([sys.executable, "-m", "venv", "--clear", str(home)], SUITE)
        _build([str(home / "bin" / "pip"), "install", "--quiet", "-r", str(pins)], SUITE)
        installed.write_text(pins.read_text())
    return home / "bin" / "python"


@functools.cache
def node_project() -> Path:
    """The directory of the Node scenarios, with their packages installed."""
    project = SUITE / "node"
    stamp = project / "node_modules" / ".package-lock.json"
    if (
        not stamp.exists()
        or stamp.stat().st_mtime < (project / "package-lock.json").stat().st_mtime
    ):
        _build(["npm", "ci", "--silent", "--ignore-scripts"], project)
    return project


def corestage_release() -> Path:
    """A fresh release build of the server."""
    _build(["cargo", "build", "--release", "--bin", "corestage"], REPOSITORY)
    return REPOSITORY / os.environ.get("CARGO_TARGET_DIR", "target") / "release" / "corestage"


@functools.cache
def _build_java() -> None:
    sources = SUITE / "java"
    stamp = PRODUCTS / "java.stamp"
    newest = max(path.stat().st_mtime for path in sources.rglob("*"))
    if not stamp.exists() or stamp.stat().st_mtime < newest:
        _build(["mvn", "--batch-mode", "--quiet", "compile"], sources)
        stamp.touch()


def _build(command: Sequence[str], directory: Path) -> None:
    try:
        subprocess.run(command, cwd=directory, check=True)
    except FileNotFoundError:
        raise SetupError(f"the suite needs `{command[0]}` on the PATH") from None
    except subprocess.CalledProcessError:
        raise SetupError(f"`{' '.join(command)}` failed in {directory}") from None
