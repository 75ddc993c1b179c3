// Asks through each JavaScript client in the ways that docs/clients.md shows, and prints what each saw.
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, streamText } from "ai";
import OpenAI from "openai";

const [baseURL, model, prompt] = process.argv.slice(2);
const client = new OpenAI({ baseURL, apiKey: "none" });
const provider = createOpenAI({ baseURL, apiKey: "none" });
const chat = { model, messages: [{ role: "user", content: prompt }], temperature: 0, max_tokens: 12 };
const seen = {};

const completion = await client.chat.completions.create(chat);
seen.chat = [completion.choices[0].message.content, completion.hallucination];

let [text, verdict] = ["", undefined];
for await (const chunk of client.chat.completions.stream(chat)) {
  text += chunk.choices[0]?.delta.content ?? "";
  verdict = chunk.hallucination ?? verdict;
}
seen.chatStream = [text, verdict];

text = "";
for await (const event of client.responses.stream({ model, input: prompt, temperature: 0, max_output_tokens: 16 })) {
  if (event.type === "response.output_text.delta") text += event.delta;
  verdict = event.response?.hallucination;
}
seen.responsesStream = [text, verdict];

for (const [name, languageModel] of [["vercelChat", provider.chat(model)], ["vercelResponses", provider(model)]]) {
  const options = { model: languageModel, prompt, temperature: 0, maxOutputTokens: 16 };
  const result = await generateText(options);
  seen[name] = [result.text, result.response.body.hallucination];

  [text, verdict] = ["", undefined];
  for await (const part of streamText({ ...options, includeRawChunks: true }).fullStream) {
    if (part.type === "error") throw part.error;
    if (part.type === "text-delta") text += part.text;
    if (part.type === "raw") verdict = (part.rawValue.response ?? part.rawValue).hallucination ?? verdict;
  }
  seen[`${name}Stream`] = [text, verdict];
}
console.log(JSON.stringify(seen));
