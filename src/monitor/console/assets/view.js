// The pieces that pages are built from. Strings only ever become text nodes.

/** @typedef {Node | string | null | undefined | false} Child */
/** @typedef {Record<string, string | undefined>} Params */
/**
 * @typedef {object} Page
 * @property {string} tab The link of the header to mark.
 * @property {number} [refreshMillis] Without it the page is drawn once.
 * @property {(params: Params) => Child[]} [controls] Drawn once, so that typing is not disturbed.
 * @property {(params: Params) => Promise<Child[]>} content
 */
/**
 * A heading, what a row shows under it, and the class of its cells.
 * @template Row
 * @typedef {[string, (row: Row) => Child | Child[], string?]} Column
 */

export const NOTHING = "–";

/** @param {Child[]} children */
export const present = (children) => /** @type {(Node | string)[]} */ (children.filter(Boolean));

/**
 * @param {string} tag
 * @param {Record<string, string>} attributes
 * @param {Child[]} children
 */
export function element(tag, attributes, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...present(children));
  return made;
}

/** @param {Params} params */
function encode(params) {
  const given = /** @type {string[][]} */ (Object.entries(params).filter(([, value]) => value));
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

/** @type {(route: string, params?: Params) => Promise<any>} */
export async function ask(route, params = {}) {
  const response = await fetch(`api/${route}${encode(params)}`).catch(() => {
    throw new Error("The broker does not answer.");
  });
  if (!response.ok) throw new Error(sentence(await response.text()));
  return response.json();
}

/** @type {(text: string) => string} */
export const sentence = (text) => `${text.charAt(0).toUpperCase()}${text.slice(1).trim()}.`;
/** @type {(page: string, params: Params, text: Child) => HTMLElement} */
export const link = (page, params, text) => element("a", { href: `#/${page}${encode(params)}` }, text);
/** @type {(...text: Child[]) => HTMLElement} */
export const title = (...text) => element("h1", {}, ...text);
/** @type {(text: string) => HTMLElement} */
export const heading = (text) => element("h2", {}, text);
/** @type {(...text: Child[]) => HTMLElement} */
export const note = (...text) => element("p", { class: "note" }, ...text);
/** @type {(...text: Child[]) => HTMLElement} */
export const warning = (...text) => element("p", { class: "notice bad" }, ...text);
/** @type {(text: string, tone: "good" | "bad" | "faint") => HTMLElement} */
export const badge = (text, tone) => element("span", { class: `badge ${tone}` }, text);
/** @type {(text: string) => HTMLElement} */
export const code = (text) => element("code", {}, text);

/**
 * @template Row
 * @param {Row[]} rows
 * @param {string} whenEmpty
 * @param {Column<Row>[]} columns
 */
export function table(rows, whenEmpty, columns) {
  if (!rows.length) return element("p", { class: "card empty" }, whenEmpty);
  const head = columns.map(([name, , kind = ""]) => element("th", { class: kind }, name));
  const cells = (/** @type {Row} */ row) =>
    columns.map(([, show, kind = ""]) => element("td", { class: kind }, ...[show(row)].flat()));
  const body = rows.map((row) => element("tr", {}, ...cells(row)));
  const parts = [element("thead", {}, element("tr", {}, ...head)), element("tbody", {}, ...body)];
  return element("div", { class: "card" }, element("table", {}, ...parts));
}

/** @param {[string, Child][]} pairs */
export function facts(pairs) {
  const rows = pairs.map(([name, value]) =>
    element("tr", {}, element("th", { scope: "row" }, name), element("td", {}, value || NOTHING)),
  );
  return element("div", { class: "card" }, element("table", {}, element("tbody", {}, ...rows)));
}

/** @type {(page: string, params: Params, next: string | null) => Child} */
export function pager(page, params, next) {
  const first = params.after && link(page, { ...params, after: undefined }, "First page");
  const further = next && link(page, { ...params, after: next }, "Next page");
  return (first || further) && element("p", { class: "pager" }, first, further);
}

/** @type {(list: {rows: unknown[], total: number}) => Child} */
export const leftOut = ({ rows, total }) =>
  total > rows.length && note(`${count(rows.length)} of ${count(total)} are shown.`);

/**
 * A form that opens `page` with its fields as parameters.
 * @type {(page: string, button: string, ...fields: HTMLElement[]) => HTMLElement}
 */
export function form(page, button, ...fields) {
  const made = element("form", {}, ...fields, element("button", {}, button));
  made.addEventListener("submit", (event) => {
    event.preventDefault();
    const entries = [...new FormData(/** @type {HTMLFormElement} */ (made))];
    const params = Object.fromEntries(entries.map(([name, it]) => [name, String(it).trim()]));
    const before = location.hash;
    location.hash = `#/${page}${encode(params)}`;
    if (location.hash === before) dispatchEvent(new HashChangeEvent("hashchange"));
  });
  return made;
}

/** @type {(name: string, label: string, params: Params) => HTMLElement} */
export const field = (name, label, params) =>
  element("input", {
    type: "search",
    name,
    placeholder: label,
    "aria-label": label,
    value: params[name] ?? "",
  });

/** @type {(page: string, params: Params, allLabel: string) => HTMLElement} */
export function nameFilter(page, params, allLabel) {
  const box = element("input", { type: "checkbox", name: "all", ...(params.all && { checked: "" }) });
  return form(
    page,
    "Filter",
    field("filter", "Part of a name", params),
    element("label", {}, box, ` ${allLabel}`),
  );
}

/** @type {(value: number | null) => string} */
export const count = (value) => (value === null ? NOTHING : Math.round(value).toLocaleString("en"));
/** @type {(value: number) => string} */
export const rounded = (value) => value.toLocaleString("en", { maximumSignificantDigits: 3 });
/** @type {(value: number) => string} */
export const rate = (value) => (value < 100 ? rounded(Number(value.toFixed(2))) : count(value));
/** @type {(share: number) => string} */
export const percent = (share) => `${Math.round(share * 100)}%`;
/** @type {(value: number | null) => string} */
export const millis = (value) => (value === null ? NOTHING : `${rounded(value)} ms`);

/** @param {number} value */
export function bytes(value) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
  const power = Math.max(0, Math.min(Math.floor(Math.log2(value) / 10), units.length - 1));
  return `${rounded(value / 1024 ** power)} ${units[power]}`;
}

/** @param {number | null} seconds */
export function duration(seconds) {
  if (seconds === null) return NOTHING;
  const minutes = Math.floor(seconds / 60);
  const hours = Math.floor(minutes / 60);
  if (hours >= 24) return `${Math.floor(hours / 24)} d ${hours % 24} h`;
  if (hours) return `${hours} h ${minutes % 60} min`;
  return minutes ? `${minutes} min ${Math.floor(seconds % 60)} s` : `${Math.floor(seconds)} s`;
}

/**
 * In the browser's zone. Swedish happens to write it as ISO 8601 does.
 * @type {(epochMillis: number | null) => string}
 */
export const time = (epochMillis) =>
  epochMillis === null ? NOTHING : new Date(epochMillis).toLocaleString("sv");
