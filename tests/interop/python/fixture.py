"""One scenario's names and clients, and what Corestage's command line says about them."""

import json
import os
import subprocess
import uuid
from collections.abc import Callable
from typing import Any

from check import until, until_equal
from rocketmq import (
    ClientConfiguration,
    ConsumeResult,
    Credentials,
    FilterExpression,
    Message,
    Producer,
    PushConsumer,
    SimpleConsumer,
)

ENDPOINT = os.environ["INTEROP_GRPC_ADDR"]
HOUR = 3600


class Listener:
    """Both a push consumer's listener and a producer's checker."""

    def __init__(self, answer: Callable[[Message], object]) -> None:
        self.consume = self.check = answer


class Fixture:
    """Its clients have the SDK's defaults, but for a timeout that suits a busy machine."""

    def __init__(self, scenario: str) -> None:
        self.topic = f"{scenario}-{uuid.uuid4().hex[:8]}"
        self.group = f"group-{self.topic}"
        self.sign_as(os.environ.get("INTEROP_CLIENT_KEYS", ""))

    def sign_as(self, keys: str) -> None:
        self.config = ClientConfiguration(ENDPOINT, Credentials(*keys.split()), request_timeout=30)

    def message(self, body: str, n: int | None = None, **fields: object) -> Message:
        message = Message()
        message.topic, message.body = self.topic, body.encode()
        if n is not None:
            message.add_property("n", str(n))
        for name, value in fields.items():
            setattr(message, name, value)
        return message

    def producer(self, check: Callable[[Message], object] | None = None) -> Producer:
        return _started(Producer(self.config, [self.topic], Listener(check) if check else None))

    def simple(self, expression: FilterExpression | None = None, group: str = "") -> SimpleConsumer:
        subscription = {self.topic: expression or FilterExpression()}
        return _started(SimpleConsumer(self.config, group or self.group, subscription))

    def push(self, succeeds: Callable[[Message], bool]) -> PushConsumer:
        listener = Listener(
            lambda message: ConsumeResult.SUCCESS if succeeds(message) else ConsumeResult.FAILURE
        )
        subscription = {self.topic: FilterExpression()}
        return _started(PushConsumer(self.config, self.group, listener, subscription))

    def described(self, group: str = "") -> Any:
        return _corestage("group", "describe", group or self.group)[0]

    def await_no_lag(self, group: str = "") -> None:
        until_equal(0, lambda: self.described(group)["lag"], "the group's lag")

    def stored(self, topic: str = "") -> list[Any]:
        """What a remoting client reads."""
        return _corestage("tail", topic or self.topic, "--from=start", "--no-follow")

    def await_dead_letter(self, body: str) -> None:
        topic = f"%DLQ%{self.group}"
        until_equal([body], lambda: [it["body"] for it in self.stored(topic)], "the dead letters")


def text(message: Message) -> str:
    return bytes(message.body).decode()


def receive(consumer: SimpleConsumer, count: int, hidden_seconds: int = HOUR) -> list[Message]:
    received: list[Message] = []

    def more() -> int:
        received.extend(consumer.receive(32, hidden_seconds))
        return len(received)

    until(f"{count} messages", more, lambda total: total >= count)
    return received


def _started(client: Any) -> Any:
    client.startup()
    return client


def _corestage(*arguments: str) -> list[Any]:
    command = [os.environ["INTEROP_CORESTAGE"], *arguments, "--json", "--timeout=30s"]
    if keys := os.environ.get("INTEROP_ADMIN_KEYS", "").split():
        command += [f"--access-key={keys[0]}", f"--secret-key={keys[1]}"]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if result.returncode != 0:
        raise RuntimeError(f"`corestage {' '.join(arguments)}` said {result.stderr}")
    return [json.loads(line) for line in result.stdout.splitlines()]
