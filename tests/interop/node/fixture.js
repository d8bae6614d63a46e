// One scenario's names and clients, and what Corestage's command line says about them.

import { execFile } from "node:child_process";
import { randomUUID } from "node:crypto";
import { promisify } from "node:util";
import { ConsumeResult, Producer, PushConsumer, SimpleConsumer } from "rocketmq-client-nodejs";
import { until, untilEqual } from "./check.js";

export const HOUR = 3_600_000;

/** Its clients have the SDK's defaults, but for a timeout that suits a busy machine. */
export class Fixture {
  options = { endpoints: process.env.INTEROP_GRPC_ADDR, namespace: "", requestTimeout: 30_000 };

  constructor(scenario) {
    this.topic = `${scenario}-${randomUUID().slice(0, 8)}`;
    this.group = `group-${this.topic}`;
    this.signAs(process.env.INTEROP_CLIENT_KEYS);
  }

  signAs(keys) {
    const [accessKey, accessSecret] = keys?.split(" ") ?? [];
    this.options.sessionCredentials = accessKey && { accessKey, accessSecret };
  }

  message(body, fields = {}) {
    return { topic: this.topic, body: Buffer.from(body), ...fields };
  }

  producer(check) {
    return started(new Producer({ ...this.options, topic: this.topic, checker: check && { check } }));
  }

  simple(filter = "*", consumerGroup = this.group) {
    const subscriptions = new Map([[this.topic, filter]]);
    return started(new SimpleConsumer({ ...this.options, consumerGroup, subscriptions }));
  }

  push(succeeds) {
    const consume = async (message) =>
      (await succeeds(message)) ? ConsumeResult.SUCCESS : ConsumeResult.FAILURE;
    const subscriptions = new Map([[this.topic, "*"]]);
    const options = {
      ...this.options,
      consumerGroup: this.group,
      subscriptions,
      messageListener: { consume },
    };
    return started(new PushConsumer(options));
  }

  async described(group = this.group) {
    return (await corestage("group", "describe", group))[0];
  }

  awaitNoLag(group = this.group) {
    return untilEqual(0, async () => (await this.described(group)).lag, "the group's lag");
  }

  /** What a remoting client reads. */
  stored(topic = this.topic) {
    return corestage("tail", topic, "--from=start", "--no-follow");
  }

  awaitDeadLetter(body) {
    return untilEqual(
      [body],
      async () => (await this.stored(`%DLQ%${this.group}`)).map(text),
      "the dead letters",
    );
  }
}

export function text(message) {
  return message.body.toString();
}

export async function receive(consumer, count, hiddenMillis = HOUR) {
  const received = [];
  const more = async () => received.push(...(await consumer.receive(32, hiddenMillis)));
  await until(`${count} messages`, more, (total) => total >= count);
  return received;
}

async function started(client) {
  await client.startup();
  return client;
}

async function corestage(...words) {
  const keys = process.env.INTEROP_ADMIN_KEYS?.split(" ");
  const account = keys ? [`--access-key=${keys[0]}`, `--secret-key=${keys[1]}`] : [];
  const command = [...words, "--json", "--timeout=30s", ...account];
  const { stdout } = await promisify(execFile)(process.env.INTEROP_CORESTAGE, command, {
    maxBuffer: 1 << 24,
  });
  const lines = stdout.split("\n").filter(Boolean);
  return lines.map((line) => JSON.parse(line));
}
