// The scenarios of the Node SDK. Each export is one.

import assert from "node:assert/strict";
import { inspect } from "node:util";
import { FilterExpression } from "rocketmq-client-nodejs";
import definitions from "rocketmq-client-nodejs/proto/apache/rocketmq/v2/definition_pb.js";
import { notBefore, until, untilEqual } from "./check.js";
import { HOUR, receive, text } from "./fixture.js";
import { order } from "./orders.js";

const { FilterType, TransactionResolution } = definitions;

/** Even the timeout is the default, which a busy machine can overrun. So each step insists. */
export async function defaultsNeedNoSetUp(f) {
  delete f.options.requestTimeout;
  const consumer = await until("a consumer", () => f.simple());
  const producer = await until("a producer", () => f.producer());
  await untilEqual([], () => consumer.receive(), "the answer to a whole long poll");
  await until("a send", () => producer.send(f.message("hello")));
  const got = await until("the message", async () => (await consumer.receive())[0]);
  assert.equal(text(got), "hello");
  await untilEqual(undefined, () => consumer.ack(got), "the ack");
}

export async function toolsShowTheConsumer(f) {
  const [consumer, producer] = await Promise.all([f.simple(), f.producer()]);
  await producer.send(f.message("hello"));
  const [got] = await receive(consumer, 1);
  const { members, lag, inFlight } = await f.described();
  assert.deepEqual([members.map((it) => it.clientId), lag, inFlight], [[consumer.clientId], 1, 1]);
  await consumer.ack(got);
  await f.awaitNoLag();
  await consumer.shutdown();
  await untilEqual([], async () => (await f.described()).members, "the members");
}

export async function bothProtocolsReadTheSame(f) {
  const large = "é".repeat(500_000);
  const producer = await f.producer();
  const sent = await producer.send(
    f.message(large, { tag: "new", keys: ["key"], properties: new Map([["n", "1"]]) }),
  );
  assert.deepEqual(
    (await f.stored()).map((it) => [it.body === large, it.id, it.tag, it.keys, it.properties.n]),
    [[true, sent.messageId, "new", ["key"], "1"]],
  );
  await order("send-compressed", f.topic, "é", 500_000);
  const got = await receive(await f.simple(), 2);
  assert.deepEqual(
    got.map((it) => [it.tag, text(it) === large, Boolean(it.corrupted), it.keys, [...it.properties]]).sort(),
    [
      ["new", true, false, ["key"], [["n", "1"]]],
      ["old", true, false, ["key"], [["n", "2"]]],
    ],
  );
}

export async function filters(f) {
  const producer = await f.producer();
  for (const [n, tag] of [..."abcd"].entries()) {
    await producer.send(f.message(tag, { tag, properties: new Map([["n", `${n}`]]) }));
  }
  for (const [group, filter, expected] of [
    [`${f.group}-tags`, "a || c", ["a", "c"]],
    [`${f.group}-sql`, new FilterExpression("n > 0 AND TAGS <> 'c'", FilterType.SQL), ["b", "d"]],
  ]) {
    const consumer = await f.simple(filter, group);
    const got = await receive(consumer, 2);
    assert.deepEqual(got.map(text).sort(), expected);
    await Promise.all(got.map((message) => consumer.ack(message)));
    // A receive that finds messages need not visit every queue. One that waits does.
    void consumer.receive(32, HOUR);
    await f.awaitNoLag(group);
  }
}

export async function invisibleTime(f) {
  const [consumer, producer] = await Promise.all([f.simple(), f.producer()]);
  await producer.send(f.message("hello"));
  const [first] = await receive(consumer, 1);
  const due = Date.now() + 1500;
  await consumer.changeInvisibleDuration(first, 1500);
  const [second] = await receive(consumer, 1, 10_000);
  notBefore(due, "the second delivery");
  const [third] = await receive(consumer, 1);
  notBefore(due + 10_000, "the third delivery");
  assert.deepEqual([first.deliveryAttempt, second.deliveryAttempt, third.deliveryAttempt], [1, 2, 3]);
  await assert.rejects(consumer.ack(second), { code: 40013 });
  await consumer.changeInvisibleDuration(third, 600_000);
  await consumer.ack(third);
  await f.awaitNoLag();
}

/** The SDK ignores a policy that lists its delays, as the default one does, and so retries at once. */
export async function pushRetriesThenDeadLetter(f) {
  await order("create-group", f.group, "concurrent");
  const seen = [];
  await f.push((message) => {
    seen.push(text(message) + message.deliveryAttempt);
    return text(message) !== "poison";
  });
  const producer = await f.producer();
  await producer.send(f.message("good"));
  await producer.send(f.message("poison"));
  await f.awaitDeadLetter("poison");
  await f.awaitNoLag();
  assert.deepEqual(seen.sort(), ["good1", "poison1", "poison2"]);
}

export async function pushLeaseIsRenewed(f) {
  const attempts = [];
  let finish;
  const finished = new Promise((resolve) => (finish = resolve));
  await f.push((message) => {
    attempts.push(message.deliveryAttempt);
    return finished;
  });
  await (await f.producer()).send(f.message("slow"));
  await until("the delivery", () => attempts.length);
  // Another group's lease outlasts the push consumer's first, of 60 s.
  const clock = await f.simple("*", `${f.group}-clock`);
  await receive(clock, 1, 62_000);
  await receive(clock, 1);
  finish(true);
  await f.awaitNoLag();
  assert.deepEqual(attempts, [1]);
}

/** With no policy that it understands, the SDK gives an ordered message up at its first failure. */
export async function fifoKeepsOrderPastFailures(f) {
  await order("create-topic", f.topic, "FIFO");
  await order("create-group", f.group, "orderly");
  const producer = await f.producer();
  await assert.rejects(producer.send(f.message("of no message group")), /not match/);
  const steps = [...Array(40).keys()];
  for (const step of steps) {
    for (const messageGroup of "abc") await producer.send(f.message(messageGroup + step, { messageGroup }));
  }
  const seen = { a: [], b: [], c: [] };
  const consume = (message) => {
    seen[message.messageGroup].push(text(message));
    return text(message) !== "a7";
  };
  await Promise.all([f.push(consume), f.push(consume)]);
  await f.awaitDeadLetter("a7");
  await f.awaitNoLag();
  for (const [group, delivered] of Object.entries(seen)) {
    const expected = steps.map((step) => group + step);
    assert.deepEqual(delivered, expected);
  }
}

export async function delayAndRecall(f) {
  const [consumer, producer] = await Promise.all([f.simple(), f.producer()]);
  const due = Date.now() + 30_000;
  const recalled = await producer.send(f.message("recalled", { deliveryTimestamp: new Date(due - 1000) }));
  assert.equal((await producer.recallMessage(f.topic, recalled.recallHandle)).messageId, recalled.messageId);
  const kept = await producer.send(f.message("kept", { deliveryTimestamp: new Date(due) }));
  const [got] = await receive(consumer, 1);
  notBefore(due, "the delayed message");
  assert.equal(got.deliveryTimestamp.getTime(), due);
  assert.deepEqual((await f.stored()).map(text), ["kept"]);
  await assert.rejects(producer.recallMessage(f.topic, kept.recallHandle), /code: 40000/);
}

export async function transactions(f) {
  const verdicts = { orphan: TransactionResolution.COMMIT, refused: TransactionResolution.ROLLBACK };
  const asked = new Set();
  const producer = await f.producer(async (message) => {
    asked.add(text(message));
    return verdicts[text(message)] ?? TransactionResolution.TRANSACTION_RESOLUTION_UNSPECIFIED;
  });
  const begin = async (body) => {
    const transaction = producer.beginTransaction();
    await producer.send(f.message(body), transaction);
    return transaction;
  };
  await (await begin("rolled back")).rollback();
  // This would show a rollback that the broker forgot.
  verdicts["rolled back"] = TransactionResolution.COMMIT;
  await (await begin("committed")).commit();
  await begin("refused");
  await until("a check", () => asked.has("refused"));
  await begin("orphan");
  assert.deepEqual((await receive(await f.simple(), 2)).map(text).sort(), ["committed", "orphan"]);
  assert.equal((await f.stored()).length, 2);
}

export async function aclAdmitsAnAccount(f) {
  const seen = [];
  await f.push((message) => seen.push(text(message)));
  await (await f.producer()).send(f.message("signed"));
  await untilEqual(["signed"], () => seen, "the deliveries");
  await f.awaitNoLag();
}

export async function aclRefuses(f) {
  // A failure to start has the status only among its causes.
  const isRefusal = (error) => inspect(error, { depth: 5 }).includes("response-code=40100");
  await assert.rejects((await f.producer()).send(f.message("denied", { topic: "Vault" })), isRefusal);
  for (const keys of ["ordinary wrong-secret", undefined]) {
    f.signAs(keys);
    await Promise.all([assert.rejects(f.producer(), isRefusal), assert.rejects(f.simple(), isRefusal)]);
  }
}
