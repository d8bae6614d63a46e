// Shows the page that the address names, and keeps it fresh while it is in view.

import { groupPage, groupsPage, mismatchesPage } from "./groups.js";
import { messagePage, queuePage, searchPage } from "./messages.js";
import { overviewPage } from "./overview.js";
import { deadLettersPage, topicPage, topicsPage } from "./topics.js";
import { present } from "./view.js";

const PAGES = new Map([
  ["#/topics", topicsPage],
  ["#/topic", topicPage],
  ["#/groups", groupsPage],
  ["#/group", groupPage],
  ["#/mismatches", mismatchesPage],
  ["#/dead-letters", deadLettersPage],
  ["#/search", searchPage],
  ["#/queue", queuePage],
  ["#/message", messagePage],
]);

const [controls, error, content] = ["controls", "error", "content"].map(
  (id) => /** @type {HTMLElement} */ (document.getElementById(id)),
);

let visits = 0;
let isPressed = false;

/** Drawing again would undo a selection, swallow a click, or drop the keyboard's place. */
const isInUse = () =>
  isPressed || content.contains(document.activeElement) || getSelection()?.isCollapsed === false;

async function visit() {
  const thisVisit = ++visits;
  const [path, query] = location.hash.split("?", 2);
  const page = PAGES.get(path) ?? overviewPage;
  const params = Object.fromEntries(new URLSearchParams(query));
  for (const tab of document.querySelectorAll("nav a")) {
    tab.ariaCurrent = tab.getAttribute("href") === `#/${page.tab}` ? "page" : null;
  }
  controls.replaceChildren(...present(page.controls?.(params) ?? []));
  content.replaceChildren();
  error.hidden = true;

  /** @param {boolean} isFirst */
  async function draw(isFirst) {
    const drawn = await page.content(params).catch((/** @type {Error} */ failure) => failure);
    if (thisVisit !== visits) return;
    const failed = drawn instanceof Error;
    error.hidden = !failed;
    content.classList.toggle("stale", failed);
    if (failed) error.textContent = drawn.message;
    else if (isFirst || !isInUse()) content.replaceChildren(...present(drawn));
  }

  await draw(true);
  while (page.refreshMillis) {
    await new Promise((resolve) => setTimeout(resolve, page.refreshMillis));
    if (thisVisit !== visits) return;
    if (!document.hidden) await draw(false);
  }
}

addEventListener("pointerdown", (event) => (isPressed = event.button === 0));
addEventListener("pointerup", () => (isPressed = false));
addEventListener("pointercancel", () => (isPressed = false));
addEventListener("hashchange", visit);
visit();
