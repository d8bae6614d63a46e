"""A client that writes requests as RocketMQ's Java client does, and checks every reply."""

import base64
import hmac
import json
import socket
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

PULL_MESSAGE = 11
UPDATE_AND_CREATE_TOPIC = 17
HEART_BEAT = 34
SEND_MESSAGE_V2 = 310

TOPIC = "counted"
QUEUES = 16
MESSAGES_PER_PULL = 32
PATIENCE_SECONDS = 300

_GROUP = "consumers"
_MILLIS = 1_800_000_000_000
_BODY_BYTES = 1024
_BODY_LENGTH_AT = 84
_RESPONSE_FLAG = 1
_COMMIT_OFFSET_AND_SUSPEND = 3


class Failure(Exception):
    """A path could not be counted."""


class Account(NamedTuple):
    access_key: str
    secret_key: str


@dataclass(frozen=True)
class Request:
    code: int
    fields: Mapping[str, object]
    body: bytes = b""


class Reply(NamedTuple):
    fields: dict[str, str]
    body: bytes


class Client:
    """One connection. It sends a window of requests in one write, and awaits all their replies."""

    def __init__(self, port: int, account: Account | None) -> None:
        self._socket = socket.create_connection(("127.0.0.1", port), PATIENCE_SECONDS)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._input = self._socket.makefile("rb")
        self._account = account
        # Numbers of one width cost the same to read and to write.
        self._opaques = count(1_000_000)
        self._ends = [0] * QUEUES

    def close(self) -> None:
        self._input.close()
        self._socket.close()

    def create_topic(self) -> None:
        fields = {
            "topic": TOPIC,
            "defaultTopic": "TBW102",
            "readQueueNums": QUEUES,
            "writeQueueNums": QUEUES,
            "perm": 6,
            "topicFilterType": "SINGLE_TAG",
            "topicSysFlag": 0,
            "order": "false",
        }
        self._call([Request(UPDATE_AND_CREATE_TOPIC, fields)])

    def subscribe(self) -> None:
        subscription = {
            "topic": TOPIC,
            "subString": "*",
            "expressionType": "TAG",
            "subVersion": _MILLIS,
        }
        consumer = {
            "groupName": _GROUP,
            "consumeType": "CONSUME_PASSIVELY",
            "messageModel": "CLUSTERING",
            "consumeFromWhere": "CONSUME_FROM_FIRST_OFFSET",
            "subscriptionDataSet": [subscription],
        }
        body = {"clientID": "counter", "consumerDataSet": [consumer], "producerDataSet": []}
        self._call([Request(HEART_BEAT, {}, json.dumps(body).encode())])

    def send(self, queues: Sequence[int]) -> None:
        """Sends one message for each item of `queues`."""
        places = []
        for queue in queues:
            places.append((queue, self._ends[queue]))
            self._ends[queue] += 1
        replies = self._call([_send(*place) for place in places])
        for (queue, offset), (fields, _) in zip(places, replies, strict=True):
            if (fields.get("queueId"), fields.get("queueOffset")) != (str(queue), str(offset)):
                raise Failure(f"message {offset} of queue {queue} got the receipt {fields}")

    def pull(self, queues: Sequence[int], offset: int) -> None:
        """Pulls a full batch from each of `queues`."""
        end = offset + MESSAGES_PER_PULL
        replies = self._call([_pull(queue, offset) for queue in queues])
        for queue, (fields, records) in zip(queues, replies, strict=True):
            sent = [_body(queue, at) for at in range(offset, end)]
            if list(_bodies(records)) != sent or fields.get("nextBeginOffset") != str(end):
                raise Failure(f"a pull of queue {queue} at {offset} did not return what was sent")

    def _call(self, requests: Sequence[Request]) -> list[Reply]:
        """Returns the replies in the order of the requests. Each must be a success."""
        window = {next(self._opaques): request for request in requests}
        self._socket.sendall(b"".join(self._encode(*item) for item in window.items()))
        replies: dict[int, Reply] = {}
        while len(replies) < len(window):
            length, header_length = struct.unpack(">II", self._read(8))
            header = json.loads(self._read(header_length))
            body = self._read(length - 4 - header_length)
            if not header["flag"] & _RESPONSE_FLAG:
                continue
            opaque = header["opaque"]
            if opaque not in window or opaque in replies:
                raise Failure(f"no request awaits the reply {header}")
            if header["code"] != 0:
                raise Failure(f"a request with code {window[opaque].code} was refused: {header}")
            replies[opaque] = Reply(header.get("extFields", {}), body)
        return [replies[opaque] for opaque in window]

    def _read(self, length: int) -> bytes:
        data = self._input.read(length)
        if len(data) < length:
            raise Failure("the broker closed the connection")
        return data

    def _encode(self, opaque: int, request: Request) -> bytes:
        fields = {key: str(value) for key, value in request.fields.items()}
        if self._account:
            fields["AccessKey"] = self._account.access_key
            signed = "".join(fields[key] for key in sorted(fields)).encode() + request.body
            digest = hmac.digest(self._account.secret_key.encode(), signed, "sha1")
            fields["Signature"] = base64.b64encode(digest).decode()
        members = {
            "code": request.code,
            "extFields": fields,
            "flag": 0,
            "language": "JAVA",
            "opaque": opaque,
            "serializeTypeCurrentRPC": "JSON",
            "version": 401,
        }
        header = json.dumps(members, separators=(",", ":")).encode()
        lengths = struct.pack(">II", 4 + len(header) + len(request.body), len(header))
        return lengths + header + request.body


def _body(queue: int, offset: int) -> bytes:
    return f"{queue} {offset} ".encode().ljust(_BODY_BYTES, b"x")


def _bodies(records: bytes) -> Iterator[bytes]:
    at = 0
    while at < len(records):
        (length,) = struct.unpack_from(">I", records, at)
        (body_length,) = struct.unpack_from(">I", records, at + _BODY_LENGTH_AT)
        start = at + _BODY_LENGTH_AT + 4
        if start + body_length > at + length:
            raise Failure("a pulled record is shorter than its body")
        yield records[start : start + body_length]
        at += length


def _send(queue: int, offset: int) -> Request:
    fields = {
        "a": "producers",
        "b": TOPIC,
        "c": "TBW102",
        "d": 4,
        "e": queue,
        "f": 0,
        "g": _MILLIS,
        "h": 0,
        "i": f"UNIQ_KEY\x01{queue:016X}{offset:016X}\x02WAIT\x01true\x02TAGS\x01TagA",
        "j": 0,
        "k": "false",
        "m": "false",
    }
    return Request(SEND_MESSAGE_V2, fields, _body(queue, offset))


def _pull(queue: int, offset: int) -> Request:
    fields = {
        "queueId": queue,
        "maxMsgNums": MESSAGES_PER_PULL,
        "sysFlag": _COMMIT_OFFSET_AND_SUSPEND,
        "suspendTimeoutMillis": 15000,
        "commitOffset": offset,
        "topic": TOPIC,
        "queueOffset": offset,
        "expressionType": "TAG",
        "subVersion": _MILLIS,
        "consumerGroup": _GROUP,
    }
    return Request(PULL_MESSAGE, fields)
