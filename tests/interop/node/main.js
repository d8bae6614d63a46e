// Runs the named scenarios side by side, and reports as `go test -v` does. With no name, it lists them.

import { inspect } from "node:util";
import { Fixture } from "./fixture.js";
import * as scenarios from "./scenarios.js";

async function report(name) {
  const start = performance.now();
  let failure = "";
  try {
    await scenarios[name](new Fixture(name));
  } catch (error) {
    failure = `${inspect(error).replace(/^/gm, "    ")}\n`;
  }
  const seconds = ((performance.now() - start) / 1000).toFixed(2);
  console.log(`=== NAME ${name}\n${failure}--- ${failure ? "FAIL" : "PASS"}: ${name} (${seconds}s)`);
}

const names = process.argv.slice(2);
if (names.length === 0) console.log(Object.keys(scenarios).join("\n"));
await Promise.all(names.map(report));
// The clients' timers would keep the process alive.
process.stdout.write("", () => process.exit(0));
