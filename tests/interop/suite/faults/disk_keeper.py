"""A program that mounts one member's filesystem, in a mount namespace that was made for it.

It takes the directory, and the path of an ext4 image to make, or none for a tmpfs. It answers `ok`
once that is mounted, and after each order on its input. When the input ends, for whatever reason,
it thaws the filesystem. The mount and the loop device go with the namespace's last process.
"""

import errno
import fcntl
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

_BYTES = 4 << 30
_BLOCK_BYTES = 4096
_FIFREEZE, _FITHAW = 0xC0045877, 0xC0045878


def _mount(place: Path, image: Path | None) -> None:
    if image is None:
        _run("mount", "-t", "tmpfs", "-o", f"size={_BYTES}", "tmpfs", str(place))
        return
    with image.open("xb") as file:
        file.truncate(_BYTES)
    # The filesystem never crashes, and a journal would double the syncs of the machine's disk.
    _run("mkfs.ext4", "-q", "-m0", "-O", "^has_journal", "-T", "largefile", "-N50000", str(image))
    _run("mount", "-t", "ext4", "-o", "loop,noinit_itable", str(image), str(place))


def _fill(filler: Path) -> None:
    """Takes every free block, and writes to none."""
    with filler.open("wb") as file:
        size = _BYTES
        while size >= _BLOCK_BYTES:
            try:
                os.posix_fallocate(file.fileno(), os.fstat(file.fileno()).st_size, size)
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise
                size //= 2


def _shrink(place: Path) -> None:
    """A filler would take a tmpfs's size in memory. A write can make the new size too small."""
    for slack in range(1, 100):
        stats = os.statvfs(place)
        size = (stats.f_blocks - stats.f_bfree + slack * slack) * stats.f_frsize
        with suppress(subprocess.CalledProcessError):
            _run("mount", "-o", f"remount,size={size}", str(place))
            return
    raise OSError(f"cannot shrink {place}")


def _run(*command: str) -> None:
    subprocess.run(command, check=True, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)


def _keep(place: Path, image: Path | None) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    _mount(place, image)
    # Through any other directory, a freeze would stop a filesystem of the machine's.
    if not place.is_mount():
        sys.exit(f"nothing is mounted at {place}")
    root = os.open(place, os.O_RDONLY)
    try:
        print("ok", flush=True)
        for order in sys.stdin:
            match order.strip(), image:
                case "freeze", _:
                    fcntl.ioctl(root, _FIFREEZE)
                case "thaw", _:
                    fcntl.ioctl(root, _FITHAW)
                case "fill", None:
                    _shrink(place)
                case "clear", None:
                    _run("mount", "-o", f"remount,size={_BYTES}", str(place))
                case "fill", _:
                    _fill(place / "filler")
                case "clear", _:
                    (place / "filler").unlink()
                case _:
                    sys.exit(f"unknown order: {order}")
            print("ok", flush=True)
    finally:
        with suppress(OSError):
            fcntl.ioctl(root, _FITHAW)


if __name__ == "__main__":
    _keep(Path(sys.argv[1]), Path(sys.argv[2]) if sys.argv[2:] else None)
