// Topics, their queues, and the dead letters.

import { progressColumns } from "./groups.js";
import {
  NOTHING,
  ask,
  bytes,
  count,
  heading,
  leftOut,
  link,
  nameFilter,
  note,
  pager,
  rate,
  table,
  time,
  title,
} from "./view.js";

/** @typedef {import("./view.js").Page} Page */
/** @typedef {{name: string, permission: string, readQueues: number, writeQueues: number}} Topic */
/**
 * @typedef {{id: number, shard: number, minOffset: string, maxOffset: string, messages: number,
 *   lastStoreTime: number | null, committedOffset: string | null, lag: number | null, heldFor: string | null}} Queue
 */

/** @param {Topic} topic */
const queueCount = ({ readQueues, writeQueues }) =>
  readQueues === writeQueues ? count(readQueues) : `${count(readQueues)} read, ${count(writeQueues)} write`;

/** @type {Page} */
export const topicsPage = {
  tab: "topics",
  refreshMillis: 2000,
  controls: (params) => [
    title("Topics"),
    note("Rates are over the last minute. Counts begin when the broker starts."),
    nameFilter("topics", params, "System, retry and dead-letter topics too"),
  ],
  async content(params) {
    /** @type {{rows: (Topic & Record<"messageRate" | "byteRate" | "messagesInDay", number>)[], next: string | null}} */
    const { rows, next } = await ask("topics", params);
    return [
      table(rows, params.filter ? "No topic has such a name." : "There are no topics yet.", [
        ["Topic", (it) => link("topic", { topic: it.name }, it.name)],
        ["Permission", (it) => it.permission, "short"],
        ["Queues", queueCount, "number"],
        ["Messages/s", (it) => rate(it.messageRate), "number"],
        ["Bytes/s", (it) => bytes(it.byteRate), "number"],
        ["Messages in 24 h", (it) => count(it.messagesInDay), "number"],
      ]),
      pager("topics", params, next),
    ];
  },
};

/** @type {Page} */
export const topicPage = {
  tab: "topics",
  refreshMillis: 2000,
  async content(params) {
    /** @type {Topic & {rows: Queue[], next: string | null, groups: import("./groups.js").ProgressList}} */
    const found = await ask("topic", params);
    const { topic, group } = params;
    /** @type {import("./view.js").Column<Queue>[]} */
    const ofGroup = [
      ["Committed", (it) => it.committedOffset ?? NOTHING, "number"],
      ["Lag", (it) => count(it.lag), "number"],
      ["Held for", (it) => it.heldFor ?? NOTHING],
    ];
    return [
      title(found.name),
      note(
        `Queues: ${queueCount(found)} · Permission: ${found.permission} · `,
        link("search", { topic }, "Find a message"),
      ),
      heading(group ? `Queues, with the offsets of ${group}` : "Queues"),
      table(found.rows, "This topic has no queues.", [
        ["Queue", (it) => link("queue", { topic, queue: String(it.id) }, `Queue ${it.id}`), "short"],
        ["Shard", (it) => String(it.shard)],
        ["Last message", (it) => time(it.lastStoreTime), "short"],
        ["Messages", (it) => count(it.messages), "number"],
        ["First offset", (it) => it.minOffset, "number"],
        ["Next offset", (it) => it.maxOffset, "number"],
        ...(group ? ofGroup : []),
      ]),
      pager("topic", params, found.next),
      heading("Groups"),
      table(found.groups.rows, "No group has read this topic.", [
        ["Group", (it) => link("group", { group: it.name }, it.name)],
        ...progressColumns,
      ]),
      leftOut(found.groups),
    ];
  },
};

/** @type {Page} */
export const deadLettersPage = {
  tab: "dead-letters",
  refreshMillis: 2000,
  controls: () => [
    title("Dead letters"),
    note("Messages that a group gave up on. They stay until retention deletes them."),
  ],
  async content(params) {
    /** @type {{rows: {topic: string, group: string, queue: Queue}[], next: string | null}} */
    const { rows, next } = await ask("dead-letters", params);
    return [
      table(rows, "No group has dead letters.", [
        ["Topic", (it) => link("queue", { topic: it.topic, queue: "0" }, it.topic)],
        ["Group", (it) => link("group", { group: it.group }, it.group)],
        ["Last message", (it) => time(it.queue.lastStoreTime), "short"],
        ["Messages", (it) => count(it.queue.messages), "number"],
      ]),
      pager("dead-letters", params, next),
    ];
  },
};
