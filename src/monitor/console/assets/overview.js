// The broker at a glance.

import { chart } from "./chart.js";
import {
  NOTHING,
  ask,
  badge,
  bytes,
  count,
  duration,
  element,
  heading,
  millis,
  note,
  percent,
  rate,
  sentence,
  table,
  title,
  warning,
} from "./view.js";

/** @typedef {Record<"messagesIn" | "messagesOut" | "bytesIn" | "bytesOut" | "p50Millis" | "p99Millis", number | null>} Second */
/**
 * @typedef {Record<"id" | "core" | "load" | "messages" | "logBytes" | "queues" | "cacheHits" | "cacheMisses"
 *   | "parkedPulls" | "pendingTimers" | "openTransactions" | "damageReports", number>
 *   & {syncP99Millis: number | null}} Shard
 */
/**
 * @typedef {{role: string, term: number, peers: number, lagBytes: number | null, fault: string | null,
 *   slaves: {brokerId: number, lagBytes: number | null}[], confirmingSlave: {brokerId: number} | null}} Replication
 */
/**
 * @typedef {Record<"broker" | "cluster" | "address" | "version", string>
 *   & Record<"uptimeSeconds" | "connections" | "topics" | "groups", number>
 *   & {problems: string[], disk: {usedBytes: number, freeBytes: number} | null, seconds: Second[],
 *   shards: Shard[], replication: Replication}} Overview
 */

/** A shard's rate needs two answers that are no further apart than this. */
const RATE_SECONDS_MAX = 10;

/** @type {Overview | undefined} */
let previous;

/** @type {import("./view.js").Page} */
export const overviewPage = {
  tab: "",
  refreshMillis: 1000,
  async content() {
    /** @type {Overview} */
    const now = await ask("overview");
    const before = previous;
    previous = now;
    document.title = `${now.broker} · Corestage`;
    const damaged = now.shards.filter((shard) => shard.damageReports);
    return [
      title(now.broker, now.problems.length ? badge("not ready", "bad") : badge("ready", "good")),
      note(
        [
          now.cluster,
          now.address,
          `Corestage ${now.version}`,
          `up ${duration(now.uptimeSeconds)}`,
          describeRole(now.replication),
          ...describeSlaves(now.replication),
        ].join(" · "),
      ),
      ...now.problems.map((problem) => warning(sentence(problem))),
      now.replication.fault && warning(sentence(now.replication.fault)),
      ...damaged.map(({ id }) => warning(`Shard ${id} has found damaged data. The log says where.`)),
      tiles(now),
      charts(now),
      heading("Shards"),
      shards(now, before),
    ];
  },
};

/** @param {Replication} replication */
function describeRole({ role, term, peers, lagBytes }) {
  if (role === "master" && !peers) return "master with no slave";
  const others = peers ? `${peers} other ${peers === 1 ? "replica" : "replicas"}` : "no other replica";
  return `${role} in term ${term}, ${others}${lagBytes === null ? "" : `, lag ${bytes(lagBytes)}`}`;
}

/** @param {Replication} replication */
function describeSlaves({ slaves, confirmingSlave }) {
  const lags = slaves.map(({ brokerId, lagBytes }) =>
    lagBytes === null
      ? `slave ${brokerId} does not follow every shard`
      : `slave ${brokerId} is ${bytes(lagBytes)} behind`,
  );
  return confirmingSlave ? [...lags, `slave ${confirmingSlave.brokerId} has all that got SEND_OK`] : lags;
}

/** @param {Overview} overview */
function tiles({ seconds, connections, topics, groups, disk }) {
  const last = seconds.at(-1);
  const figures = [
    ["Messages in", `${count(last?.messagesIn ?? 0)}/s`],
    ["Messages out", `${count(last?.messagesOut ?? 0)}/s`],
    ["Send latency, p99", millis(last?.p99Millis ?? null)],
    ["Connections", count(connections)],
    ["Topics / groups", `${count(topics)} / ${count(groups)}`],
    disk
      ? [
          `Disk free (${percent(disk.usedBytes / (disk.usedBytes + disk.freeBytes))} used)`,
          bytes(disk.freeBytes),
        ]
      : ["Disk free", NOTHING],
  ];
  const tile = (/** @type {string[]} */ [name, value]) =>
    element(
      "div",
      { class: "card tile" },
      element("span", { class: "faint" }, name),
      element("b", {}, value),
    );
  return element("div", { class: "tiles" }, ...figures.map(tile));
}

/** @param {Overview} overview */
function charts({ seconds: samples }) {
  // The axis grows with a young broker's history.
  const seconds = Math.ceil(Math.max(samples.length, 1) / 20) * 20;
  /** @type {(name: string, key: keyof Second) => [string, (number | null)[]]} */
  const line = (name, key) => [name, samples.map((sample) => sample[key])];
  return element(
    "div",
    { class: "charts" },
    chart({
      title: "Messages per second",
      seconds,
      format: rate,
      lines: [line("in", "messagesIn"), line("out", "messagesOut")],
    }),
    chart({
      title: "Bytes per second",
      seconds,
      format: bytes,
      base: 2,
      lines: [line("in", "bytesIn"), line("out", "bytesOut")],
    }),
    chart({
      title: "Send latency",
      seconds,
      format: millis,
      lines: [line("median", "p50Millis"), line("p99", "p99Millis")],
    }),
  );
}

/** @type {(now: Overview, before: Overview | undefined) => HTMLElement} */
function shards(now, before) {
  /** @param {Shard} shard */
  function messageRate({ id, messages }) {
    const seconds = now.uptimeSeconds - (before?.uptimeSeconds ?? Infinity);
    if (!before || seconds <= 0 || seconds > RATE_SECONDS_MAX) return NOTHING;
    return count((messages - before.shards[id].messages) / seconds);
  }
  /** @param {Shard} shard */
  const hitRate = ({ cacheHits, cacheMisses }) =>
    cacheHits + cacheMisses ? percent(cacheHits / (cacheHits + cacheMisses)) : NOTHING;
  return table(now.shards, "", [
    ["Shard", (it) => String(it.id)],
    ["Core", (it) => String(it.core)],
    [
      "Core load",
      (it) => [element("meter", { value: String(it.load), high: "0.85", optimum: "0" }), percent(it.load)],
      "short",
    ],
    ["Messages/s", messageRate, "number"],
    ["Log", (it) => bytes(it.logBytes), "number"],
    ["Queues", (it) => count(it.queues), "number"],
    ["Sync p99", (it) => millis(it.syncP99Millis), "number"],
    ["Cache hits", hitRate, "number"],
    ["Long polls", (it) => count(it.parkedPulls), "number"],
    ["Timers", (it) => count(it.pendingTimers), "number"],
    ["Transactions", (it) => count(it.openTransactions), "number"],
  ]);
}
