// Every node is made here, and strings become text nodes, so nothing a model writes is read as HTML.

export const byId = (id) => document.getElementById(id);

export function element(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("--")) node.style.setProperty(name, value);
    else node.setAttribute(name, value);
  }
  return fill(node, ...children);
}

/** Children may be nested in arrays, and those that are false, null or empty are left out. */
export function fill(node, ...children) {
  node.replaceChildren(...children.flat(Infinity).filter(Boolean));
  return node;
}

/** Wraps ranges of a text. The API counts code points, where JavaScript counts UTF-16 units. */
export function marked(text, ranges, wrap) {
  const characters = Array.from(text);
  const slice = (start, end) => characters.slice(start, end).join("");
  const nodes = [];
  let done = 0;
  for (const range of [...ranges].sort((a, b) => a.start - b.start)) {
    const start = Math.max(range.start, done);
    if (start >= Math.min(range.end, characters.length)) continue;
    nodes.push(slice(done, start), wrap(slice(start, range.end), range));
    done = range.end;
  }
  return [...nodes, slice(done)];
}

export const decimal = (value) => (value == null ? "–" : value.toFixed(2));
export const words = (name) => name.replaceAll("_", " ");
export const counted = (count, noun) => `${count.toLocaleString()} ${noun}${count === 1 ? "" : "s"}`;
export const quiet = (...children) => element("p", { class: "quiet" }, children);
export const badge = (kind, text = words(kind)) => element("span", { class: `badge ${kind}` }, text);
export const card = (title, ...children) =>
  element("section", { class: `card ${title.toLowerCase()}` }, element("h2", {}, title), children);
