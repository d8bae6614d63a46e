"""The scenarios of the Python SDK."""

import sys
import threading
import time
from collections.abc import Callable

from check import equal, fails, not_before, until, until_equal
from fixture import ENDPOINT, HOUR, Fixture, receive, text
from rocketmq import (
    ClientConfiguration,
    Credentials,
    FilterExpression,
    Message,
    Transaction,
    TransactionResolution,
)
from rocketmq.grpc_protocol import FilterType
from runner import order, run

SCENARIOS: dict[str, Callable[[Fixture], None]] = {}


def scenario(function: Callable[[Fixture], None]) -> Callable[[Fixture], None]:
    SCENARIOS[function.__name__] = function
    return function


@scenario
def defaults_need_no_set_up(f: Fixture) -> None:
    """Even the timeout is the default, which a busy machine can overrun. So each step insists."""
    f.config = ClientConfiguration(ENDPOINT, Credentials())
    consumer, producer = until("a consumer", f.simple), until("a producer", f.producer)
    until_equal([], lambda: consumer.receive(32, 10), "the answer to a whole long poll")
    until("a send", lambda: producer.send(f.message("hello")))
    got = receive(consumer, 1, 10)[0]
    equal("hello", text(got), "the body")
    until_equal(None, lambda: consumer.ack(got), "the ack")


@scenario
def tools_show_the_consumer(f: Fixture) -> None:
    consumer = f.simple()
    f.producer().send(f.message("hello"))
    (got,) = receive(consumer, 1)
    group = f.described()
    equal(["PYTHON"], [it["language"] for it in group["members"]], "the members")
    equal((1, 1), (group["lag"], group["inFlight"]), "the lag, and the part in flight")
    consumer.ack(got)
    f.await_no_lag()
    consumer.shutdown()
    until_equal([], lambda: f.described()["members"], "the members")


@scenario
def both_protocols_read_the_same(f: Fixture) -> None:
    large = "é" * 500_000
    sent = f.producer().send_async(f.message(large, n=1, tag="new", keys="key")).result()
    (pulled,) = f.stored()
    equal(
        (True, sent.message_id, "new", ["key"], "1"),
        (
            pulled["body"] == large,
            pulled["id"],
            pulled["tag"],
            pulled["keys"],
            pulled["properties"]["n"],
        ),
        "what a remoting client reads",
    )
    order("send-compressed", f.topic, "é", 500_000)
    got = receive(f.simple(), 2)
    equal(
        [("new", {"key"}, {"n": "1"}), ("old", {"key"}, {"n": "2"})],
        sorted((it.tag, it.keys, it.properties) for it in got),
        "what the SDK reads",
    )
    equal([(True, False)] * 2, [(text(it) == large, it.corrupted) for it in got], "the bodies")


@scenario
def filters(f: Fixture) -> None:
    producer = f.producer()
    for n, tag in enumerate("abcd"):
        producer.send(f.message(tag, n=n, tag=tag))
    for name, expression, expected in (
        ("tags", FilterExpression("a || c"), ["a", "c"]),
        ("sql", FilterExpression("n > 0 AND TAGS <> 'c'", FilterType.SQL), ["b", "d"]),
    ):
        group = f"{f.group}-{name}"
        consumer = f.simple(expression, group)
        got = receive(consumer, 2)
        equal(expected, sorted(map(text, got)), f"what passes the {name} filter")
        for message in got:
            consumer.ack(message)
        # A receive that finds messages need not visit every queue. One that waits does.
        consumer.receive_async(32, HOUR)
        f.await_no_lag(group)


@scenario
def invisible_time(f: Fixture) -> None:
    consumer = f.simple()
    f.producer().send(f.message("hello"))
    (first,) = receive(consumer, 1)
    due = time.time() + 2
    consumer.change_invisible_duration(first, 2)
    (second,) = receive(consumer, 1, 10)
    not_before(due, "the second delivery")
    (third,) = receive(consumer, 1)
    not_before(due + 10, "the third delivery")
    equal([1, 2, 3], [it.delivery_attempt for it in (first, second, third)], "the attempts")
    fails("40013", lambda: consumer.ack(second))
    consumer.change_invisible_duration(third, 600)
    consumer.ack(third)
    f.await_no_lag()


@scenario
def push_retries_then_dead_letter(f: Fixture) -> None:
    order("create-group", f.group, "concurrent")
    seen: list[tuple[str, int, float]] = []

    def consume(message: Message) -> bool:
        seen.append((text(message), message.delivery_attempt, time.time()))
        return text(message) != "poison"

    f.push(consume)
    producer = f.producer()
    for body in ("good", "poison"):
        producer.send(f.message(body))
    f.await_dead_letter("poison")
    f.await_no_lag()
    seen.sort()
    equal([("good", 1), ("poison", 1), ("poison", 2)], [it[:2] for it in seen], "the deliveries")
    equal(True, seen[2][2] - seen[1][2] >= 1, "that the retry waits for the group's first delay")


@scenario
def push_lease_is_renewed(f: Fixture) -> None:
    attempts: list[int] = []
    finish = threading.Event()

    def consume(message: Message) -> bool:
        attempts.append(message.delivery_attempt)
        return finish.wait()

    f.push(consume)
    f.producer().send(f.message("slow"))
    until("the delivery", lambda: attempts)
    # Another group's lease outlasts the push consumer's first, of 60 s.
    clock = f.simple(group=f"{f.group}-clock")
    receive(clock, 1, 62)
    receive(clock, 1)
    finish.set()
    f.await_no_lag()
    equal([1], attempts, "the attempts")


@scenario
def fifo_keeps_order_past_failures(f: Fixture) -> None:
    order("create-topic", f.topic, "FIFO")
    order("create-group", f.group, "orderly")
    producer = f.producer()
    fails("not match", lambda: producer.send(f.message("of no message group")))
    for step in range(40):
        for group in "abc":
            producer.send(f.message(f"{group}{step}", message_group=group))
    seen: list[tuple[str, str]] = []

    def consume(message: Message) -> bool:
        seen.append((message.message_group, text(message)))
        return text(message) != "a7"

    f.push(consume)
    f.push(consume)
    f.await_dead_letter("a7")
    f.await_no_lag()
    for group in "abc":
        steps = sorted([*range(40), 7]) if group == "a" else range(40)
        delivered = [body for its_group, body in seen if its_group == group]
        equal([f"{group}{step}" for step in steps], delivered, "the order")


@scenario
def delay_and_recall(f: Fixture) -> None:
    producer, consumer = f.producer(), f.simple()
    due = int(time.time()) + 30
    recalled = producer.send(f.message("recalled", delivery_timestamp=due - 1))
    equal(recalled.message_id, producer.recall_message(f.topic, recalled.recall_handle), "the id")
    kept = producer.send(f.message("kept", delivery_timestamp=due))
    got = receive(consumer, 1)
    not_before(due, "the delayed message")
    equal([due * 1000], [it.delivery_timestamp for it in got], "the delivery time")
    equal(["kept"], [it["body"] for it in f.stored()], "the topic")
    fails("40000", lambda: producer.recall_message(f.topic, kept.recall_handle))


@scenario
def transactions(f: Fixture) -> None:
    verdicts = {"orphan": TransactionResolution.COMMIT, "refused": TransactionResolution.ROLLBACK}
    unknown = TransactionResolution.TRANSACTION_RESOLUTION_UNSPECIFIED
    asked: set[str] = set()

    def check(message: Message) -> object:
        asked.add(text(message))
        return verdicts.get(text(message), unknown)

    producer = f.producer(check)

    def begin(body: str) -> Transaction:
        transaction = producer.begin_transaction()
        producer.send(f.message(body), transaction)
        return transaction

    begin("rolled back").rollback()
    # This would show a rollback that the broker forgot.
    verdicts["rolled back"] = TransactionResolution.COMMIT
    begin("committed").commit()
    begin("refused")
    until("a check", lambda: "refused" in asked)
    begin("orphan")
    equal(["committed", "orphan"], sorted(map(text, receive(f.simple(), 2))), "the messages")
    equal(2, len(f.stored()), "the number of stored messages")


@scenario
def acl_admits_an_account(f: Fixture) -> None:
    seen: list[str] = []

    def consume(message: Message) -> bool:
        seen.append(text(message))
        return True

    f.push(consume)
    f.producer().send(f.message("signed"))
    until_equal(["signed"], lambda: seen, "the deliveries")
    f.await_no_lag()


@scenario
def acl_refuses(f: Fixture) -> None:
    """The SDK only logs why it got no route."""
    producer = f.producer()
    producer.send(f.message("admitted"))
    fails("failed to fetch", lambda: producer.send(f.message("denied", topic="Vault")))
    for keys in ("ordinary wrong-secret", ""):
        f.sign_as(keys)
        fails("failed to fetch", lambda: f.producer().send(f.message("denied")))
        fails("failed to fetch", lambda: f.simple().receive(32, HOUR))
    equal(["admitted"], [it["body"] for it in f.stored()], "the topic")


if __name__ == "__main__":
    run(sys.argv[1:], lambda name: SCENARIOS[name](Fixture(name)))
