"""A filesystem of its own for each member, which can be filled and frozen."""

import enum
import subprocess
import sys
import tempfile
from contextlib import closing, suppress
from pathlib import Path

from ..peers import SetupError

_KEEPER = Path(__file__).with_name("disk_keeper.py")


class Medium(enum.Enum):
    # Only root can mount it.
    EXT4 = enum.auto()
    # It cannot be frozen.
    TMPFS = enum.auto()


class Disk:
    """Mounted at `home/disk`, for the programs that are started through `launcher`."""

    def __init__(self, home: Path, medium: Medium) -> None:
        self.place = home / "disk"
        self.place.mkdir()
        self._image = home / "disk.img"
        image = [self._image] if medium == Medium.EXT4 else []
        # It is not among `processes`, and no Ctrl-C reaches it: it must live to thaw the disk.
        self._keeper = subprocess.Popen(
            ["unshare", "--mount", sys.executable, "-I", _KEEPER, self.place, *image],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        self._await_answer()
        self.launcher = ("nsenter", f"--mount=/proc/{self._keeper.pid}/ns/mnt")

    def from_outside(self, path: Path) -> Path:
        """The runner's way to a path on the disk."""
        return Path(f"/proc/{self._keeper.pid}/root{path}")

    def order(self, verb: str) -> None:
        """Takes `fill` and `clear`, or `freeze` and `thaw`."""
        print(verb, file=self._keeper.stdin, flush=True)
        self._await_answer()

    def close(self) -> None:
        if self._keeper.returncode is None:
            self._keeper.communicate()

    def discard(self) -> None:
        self.close()
        self._image.unlink(missing_ok=True)

    def _await_answer(self) -> None:
        assert self._keeper.stdout is not None
        if (said := self._keeper.stdout.readline()) != "ok\n":
            said += self._keeper.stdout.read()
            self.close()
            raise SetupError(f"the disk at {self.place} failed:\n{said}")


def best_medium(scratch: Path) -> Medium | None:
    """Tries what the machine allows."""
    trials = {Medium.EXT4: ("fill", "clear", "freeze", "thaw"), Medium.TMPFS: ("fill", "clear")}
    for medium, orders in trials.items():
        with (
            suppress(SetupError),
            tempfile.TemporaryDirectory(dir=scratch) as home,
            closing(Disk(Path(home), medium)) as disk,
        ):
            for order in orders:
                disk.order(order)
            return medium
    return None
