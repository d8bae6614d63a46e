"""A cluster that shares a network namespace with its clients, and with nothing else."""

import json
import os
import subprocess
import sys
import time
import zlib
from functools import partial

from . import namespace, processes
from .cluster import HOST, Cluster, Host
from .peers import SetupError

_SEND_MESSAGE = 10
_CREATE_TOPIC = 17
_GET_ROUTE = 105
_CREATE_GROUP = 200
_COMPRESSED = "1"


class Sealed(Cluster):
    """Obeys three orders, for clients that have no remoting protocol:

    `create-topic NAME TYPE`
    `create-group NAME orderly|concurrent`, which allows one retry
    `send-compressed TOPIC WORD COUNT`, which has the tag `old`, the key `key` and `n=2`
    """

    _holder: subprocess.Popen[str] | None = None

    def obey(self, order: list[str]) -> None:
        match order:
            case ["create-topic", topic, kind]:
                self._create_topic(topic, kind)
            case ["create-group", name, way]:
                orderly = way == "orderly"
                group = {"groupName": name, "retryMaxTimes": 1, "consumeMessageOrderly": orderly}
                self._require(_CREATE_GROUP, json.dumps(group).encode())
            case ["send-compressed", topic, word, count]:
                self._send_compressed(topic, word * int(count))
            case _:
                super().obey(order)

    def _create_topic(self, topic: str, kind: str) -> None:
        queues = {"readQueueNums": "4", "writeQueueNums": "4", "perm": "6"}
        self._require(_CREATE_TOPIC, topic=topic, attributes=f"+message.type={kind}", **queues)
        self.namesrv.wait_until(
            f"route {topic}", lambda: self.namesrv.ask(_GET_ROUTE, topic=topic) is not None
        )

    def _send_compressed(self, topic: str, text: str) -> None:
        self._require(
            _SEND_MESSAGE,
            zlib.compress(text.encode()),
            producerGroup="runner",
            topic=topic,
            defaultTopic="TBW102",
            defaultTopicQueueNums="4",
            queueId="0",
            sysFlag=_COMPRESSED,
            flag="0",
            bornTimestamp=str(time.time_ns() // 1_000_000),
            properties="TAGS\x01old\x02KEYS\x01key\x02n\x012",
        )

    def _require(self, code: int, body: bytes = b"", /, **fields: str) -> None:
        if self.broker.ask(code, body, **fields) is None:
            raise SetupError(f"the broker refused request {code} with {fields or body!r}")

    def _start(self) -> None:
        hold = ["unshare", "--net", "--map-root-user", sys.executable, "-I", namespace.__file__]
        self._holder = processes.spawn(hold, self.home, os.environ, subprocess.PIPE)
        assert self._holder.stdout is not None
        if (said := self._holder.stdout.readline()) != "ready\n":
            raise SetupError(f"cannot make a network namespace: {said}")
        target = f"--target={self._holder.pid}"
        enter = ("nsenter", target, "--user", "--net", "--preserve-credentials")
        sockets = partial(namespace.new_socket, str(self.home / namespace.SOCKET_NAME))
        self.client_host = self.namesrv.host = self.broker.host = Host(HOST, enter, sockets)
        super()._start()

    def _kill(self) -> None:
        super()._kill()
        if self._holder is not None:
            self._holder.kill()
            self._holder.wait()
