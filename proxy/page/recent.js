// The second view: the rate over time, and the latest verdicts.

import { attempt, json } from "./api.js";
import { badge, byId, counted, decimal, element, fill, quiet } from "./dom.js";
import { outcome, verdictCards } from "./verdict.js";

const NOTHING = "Nothing under this key yet. Ask a question, or use the key that your client sends.";

const clock = (seconds) => new Date(seconds * 1000).toLocaleTimeString([], { timeStyle: "short" });
const share = ({ flagged, clear }) => flagged / (flagged + clear || 1);
const percent = (counts) => (counts.flagged + counts.clear ? `${Math.round(100 * share(counts))}%` : "–");
const summary = ({ flagged, clear, unscored }) => `${flagged} flagged, ${clear} clear, ${unscored} not scored`;

export async function loadRecent() {
  const [rate, recent] = await Promise.all([
    json(`v1/hallucination/rate?minutes=${byId("period").value}`),
    json("v1/hallucination/recent"),
  ]);
  fill(byId("rate"), chart(rate.data));
  fill(byId("verdicts"), recent.data.length ? recent.data.map(row) : quiet(NOTHING));
}

function chart(buckets) {
  const sum = (name) => buckets.reduce((total, bucket) => total + bucket[name], 0);
  const total = { flagged: sum("flagged"), clear: sum("clear"), unscored: sum("unscored") };
  const label = `Flagged share from ${clock(buckets[0].time)} until now: ${percent(total)}`;
  const ticks = [buckets[0], buckets[buckets.length >> 1], buckets.at(-1)];
  return [
    element("p", {}, element("strong", { class: "figure" }, percent(total)), summary(total)),
    element("div", { class: "chart", role: "img", "aria-label": label }, buckets.map(bar)),
    element("div", { class: "row spread quiet" }, ticks.map(({ time }) => element("span", {}, clock(time)))),
  ];
}

function bar(bucket) {
  const title = `${clock(bucket.time)}: ${summary(bucket)}`;
  return element("span", { class: bucket.flagged + bucket.clear ? "scored" : "", "--share": share(bucket), title });
}

function row(record) {
  const { hallucination: verdict, hallucinated } = record;
  const heading = element(
    "summary",
    {},
    element("time", { class: "quiet" }, clock(record.created)),
    outcome(verdict),
    element("strong", {}, decimal(verdict.score)),
    element("span", { class: "topic" }, record.prompt ?? `${record.model}, ${counted(verdict.spans.length, "doubt")}`),
    hallucinated != null && badge("labelled", hallucinated ? "marked wrong" : "marked right"),
  );
  const body = element("div", {}, quiet(record.id), verdictCards(record));
  return element("details", { class: "verdict" }, heading, body);
}

byId("period").onchange = byId("refresh").onclick = () => attempt(loadRecent);
