import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { readFileSync, writeFileSync } from "node:fs";
import { resolve } from "node:path";
import { test } from "node:test";

import { HOST, eventually, freePorts, launch, startBroker } from "./harness.js";

const ALERTS = resolve("../../conf/alerts.yml");
const dashboard = JSON.parse(readFileSync("../../conf/grafana-dashboard.json"));
const manual = readFileSync("../../docs/operations.md", "utf8");
const promtool = (words, input) => execFileSync("promtool", words, { input, encoding: "utf8" });
const metricsIn = (text) => new Set(text.match(/\b(rocketmq|corestage)_[a-z_]+/g));

/** Gives a function that asks Prometheus's API. Its scrape job is the one in the manual. */
async function startPrometheus(t, target) {
  const address = `${HOST}:${await freePorts(1)}`;
  const relabelling = manual.match(/^ +metric_relabel_configs:[^`]+/m)[0];
  const job = (name) => `  - job_name: ${name}\n    static_configs: [{ targets: ["${target}"] }]\n`;
  const command = (directory) => {
    const head = `global: { scrape_interval: 1s, evaluation_interval: 1s }\nrule_files: ["${ALERTS}"]\n`;
    writeFileSync(
      `${directory}/config.yml`,
      `${head}scrape_configs:\n${job("corestage")}${job("renamed")}${relabelling}`,
    );
    return [
      `--config.file=${directory}/config.yml`,
      `--storage.tsdb.path=${directory}/data`,
      `--web.listen-address=${address}`,
    ];
  };
  await launch(t, "prometheus", command, "Server is ready");
  return async (route, params = {}) => {
    const answer = await (
      await fetch(`http://${address}/api/v1/${route}?${new URLSearchParams(params)}`)
    ).json();
    assert.equal(answer.status, "success", `${answer.error} in ${params.query}`);
    return answer.data;
  };
}

test("the alert rules are valid, and fire when they should", () => {
  promtool(["check", "rules", ALERTS]);
  promtool(["test", "rules", "alerts.test.yml"]);
});

test("Prometheus", async (t) => {
  const broker = await startBroker(t);
  const api = await startPrometheus(t, broker.http);
  const [first, second] = [broker.client(), broker.client()];
  await first.createTopic("Orders", 4);
  await first.subscribe("one", "billing", "Orders", "*");
  await second.subscribe("two", "billing", "Orders", "paid");
  const body = "x".repeat(1000);
  const ids = await Promise.all(
    Array.from({ length: 1000 }, (_, n) => [first, second][n % 2].send("Orders", n % 4, body)),
  );
  for (let queue = 0; queue < 4; queue++) {
    await first.commit("billing", "Orders", queue, await first.pull("billing", "Orders", queue, 0, 30));
  }
  await first.giveUpOn("billing", ids[0]);
  await first.send("Later", 0, body, { DELAY: 18 });
  await first.send("Later", 0, body, { TRAN_MSG: true, PGROUP: "shop" }, 4);
  await assert.rejects(first.send("no spaces", 0, body));
  const text = await (await fetch(`http://${broker.http}/metrics`)).text();
  const families = new Set([...text.matchAll(/^# TYPE (\S+)/gm)].map((match) => match[1]));
  // It has series only while a disk is filling. tests/retention/awaited.rs fills one and looks for this name.
  families.add("corestage_retention_held_bytes");
  // It has series only on a master with slaves. tests/replication/confirming.rs reads it.
  families.add("corestage_replication_slave_lag_bytes");

  await t.test("promtool has no remark on the metrics", () => {
    assert.equal(promtool(["check", "metrics"], text), "");
  });

  await t.test("scrapes counts that match the load", async () => {
    const node = 'job="corestage",cluster="DefaultCluster",node_id="broker-a",node_type="broker"';
    const billing = `${node},topic="Orders",consumer_group="billing",is_retry="false",is_system="false"`;
    const recordBytes = 91 + body.length + "Orders".length + "CLUSTER\x01DefaultCluster".length;
    const expected = {
      [`rocketmq_messages_in_total{${node},topic="Orders"}`]: 1000,
      [`rocketmq_throughput_in_total{${node},topic="Orders"}`]: 1000 * recordBytes,
      [`rocketmq_messages_out_total{${billing}}`]: 120,
      [`rocketmq_throughput_out_total{${billing}}`]: 120 * recordBytes,
      [`rocketmq_consumer_lag_messages{${billing}}`]: 880,
      [`rocketmq_consumer_lag_latency{${billing}} > bool 0`]: 1,
      [`corestage_messages_sent_back_total{${billing}}`]: 1,
      [`rocketmq_consumer_connections{${node},consumer_group="billing",consume_mode="push"}`]: 2,
      [`rocketmq_producer_connections{${node},language="java",version="v4_9_4"}`]: 2,
      [`rocketmq_rpc_latency_count{${node}}`]: 1002,
      [`corestage_refusals_total{${node},request="send"}`]: 1,
      [`corestage_shard_messages_total{${node}}`]: 1001,
      [`corestage_shard_pending_timers{${node}}`]: 1,
      [`corestage_shard_open_transactions{${node}}`]: 1,
      [`corestage_shard_sync_duration_seconds_count{${node}} > bool 0`]: 4,
      [`corestage_connections{${node}}`]: 2,
      [`corestage_mismatched_groups{${node}}`]: 1,
      [`corestage_replication_role{${node},role="master"}`]: 1,
      [`corestage_ready{${node}}`]: 1,
      'corestage_namesrv_brokers{job="corestage"}': 1,
      'rocketmq_rpc_latency_milliseconds_count{job="renamed"}': 1002,
      'rocketmq_consumer_lag_latency_milliseconds{job="renamed"} > bool 0': 1,
      'rocketmq_storage_size_bytes{job="renamed"} > bool 1e6': 1,
      'ALERTS{job="corestage",alertname="CorestageSubscriptionsDiffer"}': 1,
    };
    await eventually(async () => {
      const found = {};
      for (const query of Object.keys(expected)) {
        found[query] = Number((await api("query", { query: `sum(${query})` })).result[0]?.value[1]);
      }
      assert.deepEqual(found, expected);
    });
  });

  await t.test("the rules and the dashboard use only metrics that exist", () => {
    const used = metricsIn(readFileSync(ALERTS, "utf8") + JSON.stringify(dashboard));
    const missing = [...used].filter((name) => !families.has(name.replace(/_(bucket|sum|count)$/, "")));
    assert(used.size > 0);
    assert.deepEqual(missing, []);
  });

  await t.test("every query of the dashboard finds data", async () => {
    const targets = dashboard.panels.flatMap((panel) => panel.targets ?? []);
    assert(targets.length > 0);
    for (const { expr } of targets) {
      const query = expr.replaceAll("$__rate_interval", "5m").replaceAll(/\$(cluster|broker)/g, ".+");
      await eventually(async () => assert.notDeepEqual((await api("query", { query })).result, [], query));
    }
  });

  await t.test("the manual lists exactly the metrics that exist", () => {
    const firstCells = manual.match(/^\| `[^|]+/gm).join();
    assert.deepEqual([...metricsIn(firstCells)].sort(), [...families].sort());
  });
});
