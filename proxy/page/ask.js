// The first view: ask a question, and watch the answer arrive.

import { attempt, chunks, json } from "./api.js";
import { byId, card, element, fill } from "./dom.js";
import { answerText, outcome, verdictCards } from "./verdict.js";

export async function loadModels() {
  if (byId("model").length) return;
  const { data } = await json("v1/models");
  fill(byId("model"), data.map(({ id }) => element("option", {}, id)));
}

function request() {
  return {
    model: byId("model").value,
    messages: [{ role: "user", content: byId("question").value }],
    temperature: byId("temperature").valueAsNumber,
    max_tokens: byId("max-tokens").valueAsNumber,
    stream: true,
    comeagain: { reprompt: byId("reprompt").value || undefined, context: byId("context").value || undefined },
  };
}

async function ask(signal) {
  await loadModels();
  const text = answerText();
  const record = {};
  fill(byId("result"), card("Answer", text));
  for await (const chunk of chunks("v1/chat/completions", request(), signal)) {
    text.append(chunk.choices?.[0]?.delta?.content ?? "");
    record.id ||= chunk.id;
    record.hallucination = chunk.hallucination ?? record.hallucination;
  }
  if (!record.hallucination) throw new Error("The answer came without a verdict.");
  fill(byId("result"), verdictCards({ ...record, answer: text.textContent }));
  return `Done, and ${outcome(record.hallucination).textContent}.`;
}

function setBusy(busy) {
  const [shown, hidden] = busy ? [byId("stop"), byId("send")] : [byId("send"), byId("stop")];
  const hadFocus = document.activeElement === hidden;
  shown.hidden = false;
  hidden.hidden = true;
  if (hadFocus) shown.focus();
  byId("result").setAttribute("aria-busy", busy);
}

byId("ask-form").onsubmit = async (event) => {
  event.preventDefault();
  if (byId("send").hidden) return;
  const controller = new AbortController();
  let status = "There is no verdict: the answer did not finish.";
  byId("stop").onclick = () => controller.abort();
  byId("status").textContent = "Asking…";
  setBusy(true);
  await attempt(async () => (status = await ask(controller.signal)));
  setBusy(false);
  byId("status").textContent = status;
};

byId("question").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("ask-form").requestSubmit();
};
