"""A broker whose store lies on a small tmpfs, in a mount namespace that ends with it."""

import os
from collections.abc import Mapping
from pathlib import Path

from .cluster import HOST, Cluster, Host, Implementation

_BYTES = 32 << 20
_SETTINGS = {
    "shardCount": "1",
    "diskMinFreeBytes": "0",
    "mappedFileSizeCommitLog": str(256 << 10),
    "cleanResourceInterval": "100",
}


class SmallDisk(Cluster):
    """Obeys `fill PERCENT`, for which another file takes the disk to that percentage."""

    def __init__(
        self,
        home: Path,
        namesrv: Implementation,
        broker: Implementation,
        broker_settings: Mapping[str, str],
    ) -> None:
        super().__init__(home, namesrv, broker, {**_SETTINGS, **broker_settings})
        self._store = Path(self.broker.settings["storePathRootDir"])
        self._store.mkdir()
        mount = f'mount -t tmpfs -o size={_BYTES} tmpfs "$0" && exec "$@"'
        namespace = ("unshare", "--user", "--map-root-user", "--mount")
        self.broker.host = Host(HOST, (*namespace, "sh", "-c", mount, str(self._store)))

    def obey(self, order: list[str]) -> None:
        match order:
            case ["fill", percent]:
                disk = Path(f"/proc/{self.broker.pid()}/root{self._store}")
                stats = os.statvfs(disk)
                wanted = _BYTES * (100 - int(percent)) // 100
                with (disk / "filler").open("ab") as filler:
                    filler.write(bytes(max(0, stats.f_bavail * stats.f_frsize - wanted)))
            case _:
                super().obey(order)
