import { askForKey, attempt, setKey } from "./api.js";
import { loadModels } from "./ask.js";
import { byId } from "./dom.js";
import { loadRecent } from "./recent.js";

function show() {
  const view = location.hash === "#recent" ? "recent" : "ask";
  for (const link of document.querySelectorAll("nav a")) {
    const name = link.hash.slice(1);
    link.setAttribute("aria-current", name === view && "page");
    byId(`${name}-view`).hidden = name !== view;
  }
  if (view === "ask") byId("question").focus();
  attempt(view === "ask" ? loadModels : loadRecent);
}

byId("key-form").onsubmit = (event) => {
  event.preventDefault();
  setKey(byId("key").value.trim());
  event.target.reset();
  event.target.hidden = true;
  show();
};

byId("change-key").onclick = askForKey;
addEventListener("hashchange", show);
show();
