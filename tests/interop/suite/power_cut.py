"""A broker whose disk goes back to an earlier moment, as one does that loses its power."""

import shutil
import signal
from pathlib import Path

from .cluster import Cluster


class PowerCut(Cluster):
    """Obeys `stop-syncing`, and then `cut-power`, which loses all that was written in between."""

    def obey(self, order: list[str]) -> None:
        store, synced = Path(self.broker.settings["storePathRootDir"]), self.home / "synced"
        match order:
            case ["stop-syncing"]:
                self.broker.stop(signal.SIGKILL)
                shutil.copytree(store, synced)
            case ["cut-power"]:
                self.broker.stop(signal.SIGKILL)
                shutil.rmtree(store)
                synced.rename(store)
            case _:
                return super().obey(order)
        self.namesrv.wait_until("forget the killed broker", lambda: not self._registered())
        self._start_broker()
