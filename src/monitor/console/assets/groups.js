// Consumer groups: their lag, their members, and whether those agree.

import {
  NOTHING,
  ask,
  badge,
  code,
  count,
  duration,
  element,
  heading,
  leftOut,
  link,
  nameFilter,
  note,
  pager,
  table,
  title,
  warning,
} from "./view.js";

/** @typedef {import("./view.js").Page} Page */
/**
 * @typedef {{name: string, ageSeconds: number | null} &
 *   Record<"lag" | "held" | "inFlight" | "retrying" | "pulled" | "sentBack", number>} Progress
 */
/** @typedef {{rows: Progress[], total: number}} ProgressList */
/** @typedef {{group: string, clients: [string, string], difference: string}} Mismatch */
/** @typedef {Record<"clientId" | "address" | "language" | "version", string> & {silentSeconds: number}} Member */
/** @typedef {{topic: string, kind: string, expression: string, error: string | null}} Subscription */
/**
 * @typedef {{mode: string, isBroadcasting: boolean, sharedIds: string[], members: {rows: Member[], total: number},
 *   subscriptions: {rows: Subscription[], total: number}}} Online
 */

const MISMATCH_ADVICE =
  "A message that its queue's reader does not take waits for another member, and is skipped once none wants it. Give the members the same subscriptions, or a group each.";

/** @type {import("./view.js").Column<Progress>[]} */
export const progressColumns = [
  [
    "Lag",
    (it) => [
      it.held > 0 && badge(`${it.held} held for other members`, "bad"),
      it.inFlight + it.retrying > 0 &&
        badge(
          `${it.lag - it.inFlight - it.retrying} ready, ${it.inFlight} in flight, ${it.retrying} retrying`,
          "faint",
        ),
      count(it.lag),
    ],
    "number",
  ],
  ["Oldest unread", (it) => (it.lag ? duration(it.ageSeconds) : NOTHING), "number"],
  ["Pulled", (it) => count(it.pulled), "number"],
  ["Sent back", (it) => count(it.sentBack), "number"],
];

/** @type {import("./view.js").Column<Mismatch>[]} */
const mismatchColumns = [
  ["First member", (it) => code(it.clients[0])],
  ["Second member", (it) => code(it.clients[1])],
  ["Difference", (it) => it.difference],
];

/** @type {Page} */
export const groupsPage = {
  tab: "groups",
  refreshMillis: 2000,
  controls: (params) => [
    title("Groups"),
    note(
      "Lag counts the retained messages past the stored offsets. Other counts begin when the broker starts.",
    ),
    nameFilter("groups", params, "Built-in groups too"),
  ],
  async content(params) {
    /** @type {{rows: (Progress & {members: number, isMismatched: boolean, mayConsume: boolean})[], next: string | null}} */
    const { rows, next } = await ask("groups", params);
    return [
      table(rows, params.filter ? "No group has such a name." : "There are no groups yet.", [
        [
          "Group",
          (it) => [
            link("group", { group: it.name }, it.name),
            !it.members && badge("offline", "faint"),
            it.isMismatched && badge("mismatched", "bad"),
            !it.mayConsume && badge("disabled", "bad"),
          ],
        ],
        ["Members", (it) => count(it.members), "number"],
        ...progressColumns,
      ]),
      pager("groups", params, next),
    ];
  },
};

/** @type {Page} */
export const groupPage = {
  tab: "groups",
  refreshMillis: 2000,
  async content(params) {
    /** @type {{name: string, mayConsume: boolean, topics: ProgressList, online: Online | null, mismatch: Mismatch | null}} */
    const { name, mayConsume, topics, online, mismatch } = await ask("group", params);
    const sharing = online?.isBroadcasting
      ? "Broadcasting: members keep their own offsets, so there is no lag to show"
      : "Clustering";
    return [
      title(
        name,
        online ? badge("online", "good") : badge("offline", "faint"),
        !mayConsume && badge("disabled", "bad"),
      ),
      online && note(`Consume mode: ${online.mode} · ${sharing}`),
      mismatch && warning(MISMATCH_ADVICE),
      mismatch && table([mismatch], "", mismatchColumns),
      heading("Topics"),
      table(topics.rows, "This group has committed no offset.", [
        ["Topic", (it) => link("topic", { topic: it.name, group: name }, it.name)],
        ...progressColumns,
      ]),
      leftOut(topics),
      ...(online ? membership(online) : []),
    ];
  },
};

/** @param {Online} online */
function membership({ members, subscriptions, sharedIds }) {
  return [
    heading("Members"),
    table(members.rows, "", [
      ["Client", (it) => [code(it.clientId), sharedIds.includes(it.clientId) && badge("shared id", "bad")]],
      ["Address", (it) => it.address, "short"],
      ["Language", (it) => it.language, "short"],
      ["Version", (it) => it.version, "short"],
      ["Last heartbeat", (it) => `${duration(it.silentSeconds)} ago`, "number"],
    ]),
    leftOut(members),
    heading("Subscriptions"),
    table(subscriptions.rows, "This group subscribes to nothing.", [
      ["Topic", (it) => it.topic],
      ["Filter", (it) => it.kind, "short"],
      ["Expression", (it) => [code(it.expression), it.error && element("div", { class: "bad" }, it.error)]],
    ]),
    leftOut(subscriptions),
  ];
}

/** @type {Page} */
export const mismatchesPage = {
  tab: "mismatches",
  refreshMillis: 2000,
  controls: () => [title("Mismatched subscriptions"), note(MISMATCH_ADVICE)],
  async content() {
    /** @type {{rows: Mismatch[], total: number}} */
    const found = await ask("mismatches");
    return [
      table(found.rows, "The members of every group agree.", [
        ["Group", (it) => link("group", { group: it.group }, it.group), "short"],
        ...mismatchColumns,
      ]),
      leftOut(found),
    ];
  },
};
