// Assertions, and waits that end on a condition.

import assert from "node:assert/strict";
import { setTimeout as pause } from "node:timers/promises";
import { inspect, isDeepStrictEqual } from "node:util";

// How long anything may take. Only a failing scenario waits this long.
const PATIENCE_MILLIS = 120_000;

export function notBefore(due, what) {
  assert(Date.now() >= due, `${what} came ${due - Date.now()} ms early`);
}

/** Gives the first value that is good. A probe that throws counts as not yet. */
export async function until(what, probe, good = Boolean) {
  const deadline = performance.now() + PATIENCE_MILLIS;
  for (;;) {
    let last;
    try {
      last = await probe();
      if (good(last)) return last;
    } catch (error) {
      last = error;
    }
    assert(performance.now() < deadline, `gave up waiting for ${what}; last saw ${inspect(last)}`);
    await pause(250);
  }
}

export function untilEqual(expected, probe, what) {
  return until(`${what} to be ${inspect(expected)}`, probe, (actual) => isDeepStrictEqual(actual, expected));
}
