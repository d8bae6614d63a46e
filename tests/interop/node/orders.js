// Steps that the suite's runner takes for a scenario. It answers them in turn, each with an empty line.

import { createInterface } from "node:readline";

let answers;

export async function order(...words) {
  answers ??= createInterface({ input: process.stdin })[Symbol.asyncIterator]();
  console.log("=== ORDER", words.join(" "));
  await answers.next();
}
