import assert from "node:assert/strict";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { deflateSync } from "node:zlib";
import { chromium } from "playwright-core";

import { CHROMIUM, OUTPUT, PATIENCE_MILLIS, eventually, startBroker } from "./harness.js";

/** Whichever part of this became an element would have the class `planted`. */
const MARKUP = `"'><b class=planted>x</b><img class=planted src=data:, onerror=ran()><script class=planted>ran()</script>`;
const UNIQUE_ID = "7F0000010001AAAAAAAA000000000001";
const QUIET_FLAGS = ["gpu", "quic", "background-networking", "component-update", "sync"].map(
  (it) => `--disable-${it}`,
);

/** Sends and consumes in waves, and gives a function that ends it. */
function startLoad(client) {
  let isOn = true;
  const work = async (queue) => {
    for (let turn = 0, offset = 0; isOn; turn++) {
      const count = 6 + Math.round(3 * Math.sin(Date.now() / 4000));
      const order = (_, n) =>
        client.send("Orders", queue, `{"order": ${turn * 10 + n}}`.padEnd(512), { TAGS: "paid" });
      await Promise.all(Array.from({ length: count }, order));
      offset = await client.pull("billing", "Orders", queue, offset, 6);
      await client.commit("billing", "Orders", queue, offset);
      await sleep(100);
    }
  };
  const workers = Promise.all([0, 1, 2, 3].map(work));
  return () => ((isOn = false), workers);
}

async function plant(broker) {
  const [client, other] = [broker.client(), broker.client()];
  await client.createTopic("Orders", 4);
  await client.createTopic("Comments", 60);
  await Promise.all(Array.from({ length: 60 }, (_, n) => client.createTopic(`Region-${100 + n}`, 1)));
  await client.subscribe("billing-1", "billing", "Orders", "*");
  await client.subscribe(MARKUP, "moderation", "Comments", MARKUP);
  await other.subscribe("moderation-2", "moderation", "Comments", "*");
  const properties = { TAGS: MARKUP, KEYS: `post-7 ${MARKUP}`, UNIQ_KEY: UNIQUE_ID, [MARKUP]: MARKUP };
  const ids = [];
  for (const queue of [0, 1]) ids.push(await client.send("Comments", queue, MARKUP, properties));
  await client.send("Comments", 0, deflateSync(`inflated ${"z".repeat(1 << 20)}`), {}, 1);
  await client.send("Comments", 0, Buffer.from([0xff, 0, 1]));
  await client.commit("moderation", "Comments", 0, 1);
  await client.giveUpOn("moderation", ids[0]);
  // Of two neighbouring queues, one is not on shard 0, and its offsets are beyond 2^53.
  return ids.sort().at(-1);
}

test("the console", async (t) => {
  const broker = await startBroker(t);
  const id = await plant(broker);
  const stopLoad = startLoad(broker.client());
  const browser = await chromium.launch({
    executablePath: CHROMIUM,
    args: QUIET_FLAGS,
    timeout: PATIENCE_MILLIS,
  });
  t.after(() => browser.close());
  const page = await browser.newPage({ viewport: { width: 1280, height: 720 } });
  page.setDefaultTimeout(PATIENCE_MILLIS);
  const origin = `http://${broker.http}/`;
  const faults = [];
  await page.exposeFunction("ran", () => faults.push("the markup ran"));
  page.on("pageerror", (error) => faults.push(error.message));
  page.on("console", (line) => line.text().startsWith("Failed to load") || faults.push(line.text()));
  page.on("request", (request) => request.url().startsWith(origin) || faults.push(request.url()));

  const click = (name) => page.getByRole("link", { name, exact: true }).click();
  const rows = (table = 0) =>
    page.evaluate((index) => {
      const body = document.querySelectorAll("#content tbody")[index];
      return [...(body?.rows ?? [])].map((row) => [...row.cells].map((cell) => cell.textContent));
    }, table);
  /** Waits for each text, and then checks that nothing on the page came alive. */
  async function shows(screenshot, ...texts) {
    await eventually(async () => {
      const shown = await page.textContent("main");
      for (const text of texts) assert(shown.includes(text), `${text} is not in ${shown}`);
    });
    assert.equal(await page.locator(".planted, main img, main script").count(), 0);
    assert.deepEqual(faults, []);
    if (screenshot) await page.screenshot({ path: `${OUTPUT}/${screenshot}.png` });
  }
  async function find(topic, key) {
    await page.getByLabel("Topic").fill(topic);
    await page.getByLabel("Key or id").fill(key);
    await page.getByRole("button", { name: "Find" }).click();
  }

  await t.test("topics are paged and filtered", async () => {
    await page.goto(origin);
    await click("Topics");
    await shows("topics", "Region-147");
    assert.equal((await rows()).length, 50);
    await click("Next page");
    await shows(null, "Region-159");
    assert.equal((await rows())[0][0], "Region-148");
    await page.getByLabel("Part of a name").fill("comm");
    await page.keyboard.press("Enter");
    await shows(null, "Comments");
    assert.deepEqual(
      (await rows()).map((row) => [row[0], row[2], row[5]]),
      [["Comments", "60", "4"]],
    );
  });

  await t.test("a topic leads to its queues and their messages", async () => {
    await click("Comments");
    await shows("topic", "Queue 49", "moderation");
    assert.deepEqual((await rows())[0].slice(3), ["3", "0", "3"]);
    await click("Queue 0");
    await shows("queue", MARKUP, "inflated zzz", "ff 00 01");
    await click("0 @ 1");
    await shows(null, "shown inflated · only the start is shown");
    assert.equal((await page.textContent("pre")).length, 64 << 10);
  });

  await t.test("groups show lag, members and mismatches", async () => {
    await click("Groups");
    await shows("groups", "billing", "mismatched");
    // Two messages past the offset of queue 0, and one in queue 1, where the group has no offset yet.
    assert.deepEqual((await rows())[1].slice(1, 3), ["2", "3"]);
    await click("moderation");
    await shows("group", MARKUP, "moderation-2", "v4_9_4");
    await click("Comments");
    await shows(null, "with the offsets of moderation");
    assert.deepEqual((await rows())[0].slice(-3), ["1", "2", "–"]);
    await click("Mismatches");
    await shows("mismatches", MARKUP, "from Comments the first takes tags");
  });

  await t.test("dead letters can be read", async () => {
    await click("Dead letters");
    await shows("dead-letters", "%DLQ%moderation");
    await click("%DLQ%moderation");
    await shows(null, MARKUP);
  });

  await t.test("messages are found by key, unique id and offset id", async () => {
    await click("Messages");
    await shows(null, "Find a message");
    for (const [topic, key, count] of [
      ["Comments", "post-7", 2],
      ["Comments", id, 1],
      ["Comments", UNIQUE_ID, 2],
      ["", id, 1],
    ]) {
      await find(topic, key);
      await eventually(async () => assert.equal((await rows()).length, count));
    }
    await shows("search", MARKUP);
    await page.locator("#content a").click();
    await shows("message", "Properties");
    assert.equal(await page.textContent("pre"), MARKUP);
    assert((await rows(1)).some(([name, value]) => name === MARKUP && value === MARKUP));
    const offset = BigInt(`0x${id.slice(-16)}`);
    assert(offset > Number.MAX_SAFE_INTEGER);
    assert.deepEqual((await rows())[2], ["Physical offset", String(offset)]);
  });

  await t.test("markup in the address stays text", async () => {
    await page.goto(`${origin}#/queue?${new URLSearchParams({ topic: MARKUP, queue: MARKUP })}`);
    await shows("error", MARKUP, "This broker has no topic");
  });

  await t.test("the browser is told to refuse markup from scripts", async () => {
    const other = await browser.newPage();
    await other.goto(origin);
    await assert.rejects(
      other.evaluate(() => (document.body.innerHTML = "<b>x</b>")),
      /TrustedHTML/,
    );
    await other.close();
  });

  await t.test("the overview follows the load", async () => {
    await click("Overview");
    await shows(null, "broker-a", "Shards", "master with no slave");
    const line = () => page.evaluate(() => document.querySelector("path.first").getAttribute("d"));
    const before = await line();
    await eventually(async () => {
      assert.notEqual(await line(), before);
      assert.match(await page.textContent(".tile b"), /^[1-9]/);
      assert.equal((await rows()).filter((row) => /^[1-9]/.test(row[3])).length, 4);
    });
    assert.equal(await page.textContent("h1 .badge"), "ready");
    await shows("overview");
    await page.emulateMedia({ colorScheme: "dark" });
    await page.setViewportSize({ width: 700, height: 900 });
    await shows("overview-dark");
  });

  await t.test("it says when the broker is gone", async () => {
    await stopLoad();
    await broker.stop();
    await shows(null, "The broker does not answer.");
  });
});
