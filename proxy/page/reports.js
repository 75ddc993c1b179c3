// The parts of a verdict that tell of reprompting and of evidence.

import { badge, card, counted, decimal, element, marked, quiet, words } from "./dom.js";

const PAUSE = /(\[PAUSE\])/;
const MEASURES = ["comprehension", "entailment", "risk"];

const line = (...children) => element("p", { dir: "auto" }, children);

export function repromptCard(report) {
  const facts = [
    report.applied ? "The prompt was changed" : `The prompt went as written (${words(report.reason ?? "no reason")})`,
    report.pauses && counted(report.pauses, "pause"),
    report.cached && "from the cache",
    report.methods.length && `shading: attribution by ${report.methods.join(", ").toUpperCase()}`,
  ];
  return card(
    "Reprompting",
    report.prompt && element("p", { class: "sent", dir: "auto" }, report.prompt.split(PAUSE).map(pauseOrText)),
    element("ol", { class: "list" }, report.candidates.map((wording) => candidate(wording, report.methods))),
    quiet(facts.filter(Boolean).join(" · ")),
  );
}

const pauseOrText = (piece) => (PAUSE.test(piece) ? element("span", { class: "pause" }, piece) : piece);

function candidate(wording, methods) {
  // If no method fitted in the time, the weights are equal and say nothing.
  const shaded = methods.length ? wording.words : [];
  const heaviest = Math.max(...wording.words.map((word) => word.weight)) || 1;
  const shade = (text, { weight }) =>
    element("span", { class: "heat", "--heat": weight / heaviest, title: `weight ${decimal(weight)}` }, text);
  const measures = MEASURES.filter((name) => wording[name] != null).map((name) => `${name} ${decimal(wording[name])}`);
  return element(
    "li",
    { class: wording.rejected ? "rejected" : "" },
    line(marked(wording.text ?? "(not stored)", shaded, shade)),
    quiet(
      wording.chosen && badge("chosen"),
      wording.original && badge("original"),
      wording.restated && badge("restated"),
      wording.rejected && badge(wording.rejected),
      measures.join(" · "),
    ),
  );
}

export function evidenceCard(report) {
  return card(
    "Evidence",
    report.label
      ? line(badge(report.label), `support ${decimal(report.support)}`)
      : quiet(`Not checked (${words(report.reason ?? "no reason")}).`),
    element("ol", { class: "list" }, report.sentences.map(sentence)),
    report.repaired && quiet("This answer replaces a flagged one, and was written from these passages."),
    report.citations.map((passage) => quotation(passage.text, passage.source)),
    report.note && quiet(report.note),
  );
}

function sentence(check) {
  return element(
    "li",
    {},
    line(badge(check.label), check.text ?? "(not stored)"),
    check.quote && quotation(check.quote, check.source),
  );
}

const quotation = (text, source) => element("blockquote", { dir: "auto" }, text, element("cite", {}, source));
