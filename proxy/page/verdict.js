// An answer with its verdict: doubtful words, the score, and feedback.

import { attempt, json } from "./api.js";
import { badge, card, decimal, element, marked, quiet, words } from "./dom.js";
import { evidenceCard, repromptCard } from "./reports.js";

export function outcome(verdict) {
  if (verdict.flagged == null) return badge("unscored", `not scored: ${words(verdict.reason ?? "unknown")}`);
  return badge(verdict.flagged ? "flagged" : "clear");
}

export const answerText = (...children) => element("p", { class: "said", dir: "auto" }, children);

/** `record` has the shape of a look-up. Its `answer` is null where no text was stored. */
export function verdictCards(record) {
  const { answer, hallucination: verdict } = record;
  return [
    card(
      "Answer",
      answer == null ? quiet("The text was not stored.") : answerText(marked(answer, verdict.spans, doubtful)),
      gauge(verdict),
      quiet(caveats(verdict).filter(Boolean).join(" ")),
      feedback(record),
    ),
    verdict.reprompt && repromptCard(verdict.reprompt),
    verdict.evidence && evidenceCard(verdict.evidence),
  ];
}

function doubtful(text, span) {
  const note = `${span.category === "other" ? "doubt" : span.category} ${decimal(span.score)}`;
  return element("mark", { "--heat": span.score, "data-note": note }, text);
}

function gauge(verdict) {
  if (verdict.score == null) return element("p", {}, outcome(verdict));
  const reading = `score ${decimal(verdict.score)}, threshold ${decimal(verdict.threshold)}`;
  const meter = element("div", {
    class: `meter ${verdict.flagged ? "flagged" : "clear"}`,
    role: "meter",
    "aria-label": "Hallucination score",
    "aria-valuemax": 1,
    "aria-valuenow": verdict.score,
    "aria-valuetext": reading,
    "--score": verdict.score,
    "--threshold": verdict.threshold,
  });
  return element("div", { class: "row gauge" }, outcome(verdict), meter, element("span", {}, reading));
}

function caveats(verdict) {
  const meaning = verdict.calibrated
    ? "The score is the probability that the answer is wrong."
    : "The detector was not fitted on this model, so the score ranks answers but is no probability.";
  return [verdict.released != null && "The answer was blocked.", verdict.score != null && meaning, verdict.note];
}

function feedback({ id, hallucinated }) {
  const status = element("span", { class: "quiet", role: "status" });
  const buttons = [false, true].map((label) => {
    const button = element("button", { "aria-pressed": label === hallucinated }, label ? "Wrong" : "Right");
    button.onclick = () =>
      attempt(async () => {
        await json(`v1/hallucination/${encodeURIComponent(id)}/feedback`, { hallucinated: label });
        for (const other of buttons) other.setAttribute("aria-pressed", other === button);
        status.textContent = "Saved.";
      });
    return button;
  });
  const group = { class: "row feedback", role: "group", "aria-label": "Feedback" };
  return element("div", group, "The answer was", buttons, status);
}
