// What every page does: local times, live parts, and forms that post to the HTTP API.
import { ask, post, toast, who } from "./actions.js";
import { drawCharts } from "./charts.js";

const REFRESH_MS = 3000;
const PATIENCE_MS = 15000;
const CLOCK = { hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23" };
// What the server last sent for each live part, which is then left alone until that changes.
const served = new Map();

function localTimes(root) {
  for (const time of root.querySelectorAll("time")) {
    const when = new Date(time.dateTime);
    const today = when.toDateString() === new Date().toDateString();
    time.textContent = when.toLocaleString([], today ? CLOCK : { day: "numeric", month: "short", ...CLOCK });
    time.title = when.toString();
  }
}

async function refresh() {
  const response = await fetch(location.href, { signal: AbortSignal.timeout(PATIENCE_MS) });
  if (response.redirected) return location.reload();
  if (!response.ok) throw new Error(response.statusText);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  for (const part of document.querySelectorAll("[data-live]")) {
    const fresh = page.getElementById(part.id);
    if (!fresh) return location.reload();
    if (served.get(part.id) === fresh.innerHTML) continue;
    served.set(part.id, fresh.innerHTML);
    localTimes(fresh);
    part.replaceChildren(...fresh.childNodes);
  }
  drawCharts();
}

async function keepLive() {
  const began = performance.now();
  const busy = document.querySelector("dialog[open], [data-live] :active") || !getSelection().isCollapsed;
  if (!document.hidden && !busy) {
    document.getElementById("lost").hidden = await refresh().then(() => true, () => false);
  }
  // A page that is slow to make is asked for less often: the line needs the cores.
  setTimeout(keepLive, Math.min(Math.max(REFRESH_MS, 10 * (performance.now() - began)), PATIENCE_MS));
}

// `data-post` is the address, `data-with` holds fixed fields, and `data-ask` is a question to confirm first.
document.addEventListener("submit", async (event) => {
  const form = event.target;
  if (!form.dataset.post) return;
  event.preventDefault();
  const body = { ...JSON.parse(form.dataset.with ?? "{}"), ...Object.fromEntries(new FormData(form)) };
  if (!("anonymous" in form.dataset) && !(body.by = await who())) return;
  if (form.dataset.ask) {
    const reason = await ask({ question: form.dataset.ask, label: "Reason (optional)" });
    if (reason === null) return;
    if (reason) body.reason = reason;
  }
  const button = form.querySelector("button");
  button.disabled = true;
  try {
    await post(form.dataset.post, body);
    if (form.dataset.then) location.assign(form.dataset.then);
    else location.reload();
  } catch (error) {
    toast(error.message, "bad");
    button.disabled = false;
  }
});

document.getElementById("who")?.addEventListener("click", () => who({ again: true }));
for (const part of document.querySelectorAll("[data-live]")) served.set(part.id, part.innerHTML);
localTimes(document);
drawCharts();
if (served.size) setTimeout(keepLive, REFRESH_MS);
