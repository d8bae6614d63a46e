// Stored messages: in a queue, by key or id, and one by one.

import {
  NOTHING,
  ask,
  badge,
  bytes,
  code,
  element,
  facts,
  field,
  form,
  heading,
  link,
  note,
  pager,
  table,
  time,
  title,
} from "./view.js";

/** @typedef {import("./view.js").Page} Page */
/**
 * @typedef {Record<"isHex" | "isCut" | "isCompressed", boolean>
 *   & {text: string, inflateError: string | null, storedBytes: number}} Body
 */
/**
 * @typedef {Record<"id" | "topic" | "queueOffset", string> & Record<"uniqueId" | "tag" | "keys", string | null>
 *   & Record<"queue" | "storeTime" | "reconsumeTimes", number> & {body: Body}} Summary
 */
/**
 * @typedef {Summary & Record<"physicalOffset" | "bornHost" | "state", string>
 *   & {bornTime: number, properties: [string, string][]}} Message
 */

const OFFSET_ID = /^([0-9a-f]{32}|[0-9a-f]{56})$/i;

/** @type {(rows: Summary[], whenEmpty: string) => HTMLElement} */
function messageTable(rows, whenEmpty) {
  const clipped = (/** @type {string | null} */ text) =>
    element("span", { class: "clipped" }, text ?? NOTHING);
  return table(rows, whenEmpty, [
    ["Queue @ offset", (it) => link("message", { id: it.id }, `${it.queue} @ ${it.queueOffset}`), "short"],
    ["Stored", (it) => time(it.storeTime), "short"],
    ["Tag", (it) => clipped(it.tag)],
    ["Keys", (it) => clipped(it.keys)],
    ["Body", (it) => element("code", { class: "clipped wide" }, it.body.text)],
    ["Size", (it) => bytes(it.body.storedBytes), "number"],
  ]);
}

/** @type {Page} */
export const queuePage = {
  tab: "topics",
  controls: ({ topic, queue }) => [
    title(link("topic", { topic }, topic), ` · queue ${queue}`),
    note("Newest first."),
  ],
  async content(params) {
    /** @type {{rows: Summary[], next: string | null}} */
    const { rows, next } = await ask("queue", params);
    return [messageTable(rows, "This queue holds no messages."), pager("queue", params, next)];
  },
};

/** @type {Page} */
export const searchPage = {
  tab: "search",
  controls: (params) => [
    title("Find a message"),
    note("A key or a unique id needs its topic. An offset id does not."),
    form("search", "Find", field("topic", "Topic", params), field("key", "Key or id", params)),
  ],
  async content({ topic, key }) {
    if (!key) return [];
    if (!topic) return [messageTable([await ask("message", { id: key })], "")];
    /** @type {{rows: Summary[], rowsMax: number}} */
    const { rows, rowsMax } = await ask("search", { topic, key });
    if (!rows.length && OFFSET_ID.test(key)) {
      // Unique ids have the same form, so finding nothing by offset is no error.
      rows.push(
        ...(await ask("message", { id: key }).then(
          (it) => [it],
          () => [],
        )),
      );
    }
    return [
      messageTable(rows, "No message of this topic has that key or id."),
      rows.length === rowsMax && note(`Only the newest ${rowsMax} are shown.`),
    ];
  },
};

/** @type {Page} */
export const messagePage = {
  tab: "search",
  async content(params) {
    /** @type {Message} */
    const message = await ask("message", params);
    const { topic, body } = message;
    const about = [
      `${bytes(body.storedBytes)} stored`,
      body.inflateError
        ? `marked as compressed, but unreadable: ${body.inflateError}`
        : body.isCompressed && "shown inflated",
      body.isHex && "shown in hex",
      body.isCut && "only the start is shown",
    ];
    return [
      title("Message", message.state !== "queued" && badge(`stored as ${message.state}`, "faint")),
      note(code(message.id)),
      facts([
        ["Topic", link("topic", { topic }, topic)],
        ["Queue @ offset", `${message.queue} @ ${message.queueOffset}`],
        ["Physical offset", message.physicalOffset],
        ["Born", `${time(message.bornTime)} at ${message.bornHost}`],
        ["Stored", time(message.storeTime)],
        ["Retries", String(message.reconsumeTimes)],
      ]),
      heading("Properties"),
      table(message.properties, "This message has no properties.", [
        ["Name", ([name]) => code(name)],
        ["Value", ([, value]) => code(value)],
      ]),
      heading("Body"),
      note(about.filter(Boolean).join(" · ")),
      element("pre", { class: "card" }, body.text),
    ];
  },
};
