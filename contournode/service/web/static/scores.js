// Saves scores without leaving the page. A choice stays until the node has it.

import { show } from "./live.js";
import { askNode } from "./session.js";

const form = document.getElementById("structures");
const status = form.querySelector("[role=status]");
const button = form.querySelector(".submit button");
const { reviewer } = form.elements;
const chosen = () => [...form.querySelectorAll("[name^='score:']:checked")];

function say(textContent, className) {
  Object.assign(status, { textContent, className });
  form.toggleAttribute("data-unsaved", chosen().length > 0);
}

function sayWhatIsSaved() {
  if (chosen().length) say(`${chosen().length} not yet saved.`, "flagged");
  else say("Saved.", "done");
}

if (reviewer) reviewer.value = sessionStorage.getItem("reviewer") ?? "";

form.addEventListener("change", (event) => event.target.name.startsWith("score:") && sayWhatIsSaved());

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  const sent = chosen();
  button.disabled = true; // two saves at once could arrive in either order
  say("Saving…", "");
  try {
    const body = new URLSearchParams(new FormData(form));
    await show(await askNode(form.getAttribute("action"), { method: "POST", body }));
  } catch (error) {
    return say(`Not saved. ${error.message}`, "bad");
  } finally {
    button.disabled = false;
  }
  if (reviewer) sessionStorage.setItem("reviewer", reviewer.value);
  for (const choice of sent) choice.checked = false;
  sayWhatIsSaved();
});

addEventListener("beforeunload", (event) => {
  if (document.querySelector("[data-unsaved]")) event.preventDefault();
});
