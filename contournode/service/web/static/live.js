// Keeps the parts of a page that are marked data-live up to date.

import { askNode } from "./session.js";

const INTERVAL_MS = 3000;
const TIMEOUT_MS = 10000;

const warning = document.getElementById("stale");
const editionOf = (page) => page.querySelector("main").dataset.edition;

// Changes only what differs, so that the focus, a selection and scroll positions stay. An id follows a row that moves.
function morph(shown, fresh) {
  if (shown.isEqualNode(fresh)) return;
  if (shown.nodeType !== Node.ELEMENT_NODE) return void (shown.data = fresh.data);
  const isOurs = (name) => name !== "open"; // the reader opens and closes a <details>
  for (const name of shown.getAttributeNames()) if (isOurs(name) && !fresh.hasAttribute(name)) shown.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (isOurs(name)) shown.setAttribute(name, value);
  const rest = [...shown.childNodes];
  for (const child of [...fresh.childNodes]) {
    const place = (child.id ? rest : rest.slice(0, 1)).findIndex((each) => each.id === child.id && each.nodeName === child.nodeName);
    for (const gone of rest.splice(0, Math.max(place, 0))) gone.remove();
    if (place < 0) shown.insertBefore(child, rest[0] ?? null);
    else morph(rest.shift(), child);
  }
  for (const gone of rest) gone.remove();
}

export async function show(response) {
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (editionOf(page) !== editionOf(document)) {
    if (!document.querySelector("[data-unsaved]")) return location.reload();
    throw new Error("This job has changed, so the scores that you chose cannot be saved. Note them, then reload the page.");
  }
  for (const part of page.querySelectorAll("[data-live]")) morph(document.getElementById(part.id), part);
}

async function keepFresh() {
  if (!document.hidden) {
    const asking = askNode(location.pathname + location.search, { signal: AbortSignal.timeout(TIMEOUT_MS) });
    const error = await asking.then(show).catch((error) => error);
    const textContent = error ? `${error.message} What is shown may be out of date.` : "";
    Object.assign(warning, { textContent, hidden: !error });
  }
  setTimeout(keepFresh, INTERVAL_MS);
}

setTimeout(keepFresh, INTERVAL_MS);
