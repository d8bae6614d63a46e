"""Just enough of HTTP and of RocketMQ's gRPC protocol to try an installation from outside."""

import hmac
import http.client
import struct
import subprocess
import time

from containers import PATIENCE, Address, check

Account = tuple[str, str]
GRPC_OK = 20000


def get(address: Address, route: str) -> tuple[int, str]:
    connection = http.client.HTTPConnection(*address, timeout=10)
    try:
        connection.request("GET", route)
        answer = connection.getresponse()
        return answer.status, answer.read().decode()
    finally:
        connection.close()


def varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def encode(fields: dict[int, int | bytes]) -> bytes:
    return b"".join(
        varint(tag << 3) + varint(value)
        if isinstance(value, int)
        else varint(tag << 3 | 2) + varint(len(value)) + value
        for tag, value in fields.items()
    )


def take_varint(data: bytes) -> tuple[int, bytes]:
    if data[0] < 128:
        return data[0], data[1:]
    high, rest = take_varint(data[1:])
    return high << 7 | data[0] & 127, rest


def find(message: bytes, tag: int, *deeper: int) -> bytes:
    """The first field along a path of tags. A number comes as its decimal digits."""
    while message:
        key, message = take_varint(message)
        number, message = take_varint(message)
        value = str(number).encode()
        if key & 7 == 2:
            value, message = message[:number], message[number:]
        if key >> 3 == tag:
            return find(value, *deeper) if deeper else value
    return b""


def call(address: Address, method: str, request: bytes, account: Account | None) -> bytes:
    headers = ["content-type: application/grpc", "te: trailers", "x-mq-client-id: visitor"]
    if account:
        date = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        signature = hmac.new(account[1].encode(), date.encode(), "sha1").hexdigest()
        headers += [
            f"x-mq-date-time: {date}",
            f"authorization: MQv2-HMAC-SHA1 Credential={account[0]}, "
            f"SignedHeaders=x-mq-date-time, Signature={signature}",
        ]
    url = f"http://{address[0]}:{address[1]}/apache.rocketmq.v2.MessagingService/{method}"
    options = ["--silent", "--noproxy", "*", "--http2-prior-knowledge", "--data-binary", "@-"]
    done = subprocess.run(
        ["curl", *options, *(word for it in headers for word in ("--header", it)), url],
        input=struct.pack(">BI", 0, len(request)) + request,
        capture_output=True,
        timeout=PATIENCE,
    )
    answer = done.stdout[5:]
    is_ok = find(answer, 1, 1) == str(GRPC_OK).encode()
    check(is_ok, f"{url}: curl's status {done.returncode}, {find(answer, 1, 2).decode()}")
    return answer


def send_over_grpc(entry: Address, topic: str, body: str, account: Account | None = None) -> None:
    """As an SDK does, it asks for the route, and sends to the endpoint that the route names."""
    resource = encode({2: topic.encode()})
    endpoints = encode({1: 3, 2: encode({1: entry[0].encode(), 2: entry[1]})})
    route = call(entry, "QueryRoute", encode({1: resource, 2: endpoints}), account)
    broker = find(route, 2, 4, 3, 2)
    properties = encode({3: body.encode().hex().upper().encode(), 5: 1, 6: 1})
    message = encode({1: resource, 3: properties, 4: body.encode()})
    address = (find(broker, 1).decode(), int(find(broker, 2)))
    call(address, "SendMessage", encode({1: message}), account)
