// Ties a page to the session that opened it. When that ends, in any tab or at the node, the page is emptied.

const CHECK_MS = 5000;
const ACTIVITY_MS = 2000;
const WARNING_MS = 60000;

const { session: tag, secondsLeft } = document.body.dataset;
const tabs = new BroadcastChannel("session");
const warning = document.getElementById("ending");
const warningMs = Math.min(WARNING_MS, 500 * secondsLeft);
let endsAt = Date.now() + 1000 * secondsLeft;
let canBeExtended = true;
let isReporting = false;
let hasLeft = false;

// The next person at the screen is not taken to the last one's patient, unless the time simply ran out.
function leave(why) {
  if (hasLeft) return;
  hasLeft = true;
  document.body.replaceChildren();
  const isTimeUp = why === "ended" && Date.now() > endsAt - 1000;
  const query = isTimeUp ? { why: "time", next: location.pathname + location.search } : { why };
  location.replace(`/sign-in?${new URLSearchParams(query)}`);
}

// Every request of a page's scripts goes through this. It throws what to tell the user.
export async function askNode(address, options) {
  const response = await fetch(address, { ...options, headers: { "Contournode-Session": tag } }).catch(() => {
    throw Object.assign(new Error("The node is not answering."), { isPassing: true });
  });
  if (response.status === 401) leave("ended");
  if (hasLeft) await new Promise(() => {});
  if (!response.ok) throw Object.assign(new Error(await response.text()), { isPassing: response.status === 503 });
  return response;
}

async function check(method = "GET") {
  try {
    const answer = await (await askNode("/session", { method, signal: AbortSignal.timeout(CHECK_MS) })).json();
    [endsAt, canBeExtended] = [Date.now() + 1000 * answer.seconds_left, answer.can_be_extended];
  } catch {
    if (Date.now() > endsAt) leave("ended"); // a node that is out of reach must not leave a patient on the screen
  }
  const remedy = canBeExtended ? "Move the pointer or press a key to stay." : "Save your work, then sign in again.";
  const textContent = endsAt - Date.now() < warningMs ? `You will soon be signed out. ${remedy}` : "";
  Object.assign(warning, { textContent, hidden: !textContent });
}

async function keepChecking() {
  await check();
  setTimeout(keepChecking, Math.min(Math.max(endsAt - Date.now(), 500), CHECK_MS));
}

async function reportActivity() {
  if (isReporting) return;
  isReporting = true;
  await check("POST");
  setTimeout(() => (isReporting = false), ACTIVITY_MS);
}

async function signOut(event) {
  event.preventDefault();
  if (document.querySelector("[data-unsaved]") && !confirm("Your scores are not saved. Sign out all the same?")) return;
  const answer = await fetch("/sign-out", { method: "POST", signal: AbortSignal.timeout(CHECK_MS) }).catch(() => null);
  tabs.postMessage(null);
  if (answer?.ok) return leave("out");
  hasLeft = true;
  document.body.textContent = "The node did not answer. Close the browser to be sure that you are signed out.";
}

if (tag) {
  tabs.onmessage = ({ data }) => data === tag || leave("ended");
  tabs.postMessage(tag);
  for (const kind of ["pointerdown", "keydown", "wheel"]) addEventListener(kind, reportActivity, { capture: true, passive: true });
  // Browsers also fire this when the page changes under a pointer that is still.
  addEventListener("pointermove", (event) => (event.movementX || event.movementY) && reportActivity());
  document.addEventListener("visibilitychange", () => document.hidden || check());
  document.addEventListener("formdata", (event) => event.target.method === "post" && event.formData.set("session", tag), true);
  document.getElementById("sign-out").addEventListener("submit", signOut);
  // A page that the browser keeps for Back may be shown after its session has ended.
  addEventListener("pagehide", (event) => event.persisted && document.body.replaceChildren());
  addEventListener("pageshow", (event) => event.persisted && location.reload());
  keepChecking();
}
