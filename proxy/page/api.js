// Calls to the proxy. Paths are relative, so the page also works under a path prefix.

import { byId } from "./dom.js";

const KEY = "comeagain-key";

export const setKey = (key) => sessionStorage.setItem(KEY, key);

export function askForKey() {
  byId("key-form").hidden = false;
  byId("key").focus();
}

async function call(path, body, signal) {
  const key = sessionStorage.getItem(KEY);
  const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { method: body ? "POST" : "GET", headers, body: JSON.stringify(body), signal });
  if (response.ok) return response;
  if (response.status === 401) {
    askForKey();
    throw new Error(key ? "That key was refused." : "");
  }
  const { error } = await response.json().catch(() => ({}));
  throw new Error(error?.message ?? `The proxy answered ${response.status}.`);
}

export const json = async (path, body) => (await call(path, body)).json();

export async function* chunks(path, body, signal) {
  const reader = (await call(path, body, signal)).body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const data of lines.filter((line) => line.startsWith("data:")).map((line) => line.slice(5).trim())) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The answer broke off.");
}

/** Runs something that the user asked for, and shows why if it fails. */
export async function attempt(action) {
  const problem = byId("problem");
  problem.hidden = true;
  try {
    await action();
  } catch (error) {
    problem.textContent = error.message;
    problem.hidden = error.name === "AbortError" || !error.message;
  }
}
