// Asks through each JavaScript client in the ways that docs/clients.md shows, and prints what each saw.
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, streamText } from "ai";
import OpenAI from "openai";

const [baseURL, model, api, prompt] = process.argv.slice(2);
const client = new OpenAI({ baseURL, apiKey: "none" });
const provider = createOpenAI({ baseURL, apiKey: "none" });
const seen = {};

async function openaiChat() {
  const request = { model, messages: [{ role: "user", content: prompt }], temperature: 0, max_tokens: 12 };
  const completion = await client.chat.completions.create(request);
  seen.openai = [completion.choices[0].message.content, completion.hallucination];

  let [text, verdict] = ["", undefined];
  for await (const chunk of client.chat.completions.stream(request)) {
    text += chunk.choices[0]?.delta.content ?? "";
    verdict = chunk.hallucination ?? verdict;
  }
  seen.openaiStream = [text, verdict];
}

async function openaiResponses() {
  const request = { model, input: prompt, temperature: 0, max_output_tokens: 16 };
  const response = await client.responses.create(request);
  seen.openai = [response.output_text, response.hallucination];

  let [text, verdict] = ["", undefined];
  for await (const event of client.responses.stream(request)) {
    if (event.type === "response.output_text.delta") text += event.delta;
    verdict = event.response?.hallucination;
  }
  seen.openaiStream = [text, verdict];
}

async function vercel(languageModel) {
  const options = { model: languageModel, prompt, temperature: 0, maxOutputTokens: 16 };
  const result = await generateText(options);
  seen.vercel = [result.text, result.response.body.hallucination];

  let [text, verdict] = ["", undefined];
  for await (const part of streamText({ ...options, includeRawChunks: true }).fullStream) {
    if (part.type === "error") throw part.error;
    if (part.type === "text-delta") text += part.text;
    if (part.type === "raw") verdict = (part.rawValue.response ?? part.rawValue).hallucination ?? verdict;
  }
  seen.vercelStream = [text, verdict];
}

await (api === "chat" ? openaiChat() : openaiResponses());
await vercel(provider[api](model));
console.log(JSON.stringify(seen));
