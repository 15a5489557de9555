// Asking the person, telling the person, and posting to the HTTP API.
const TOAST_MS = 5000;
let toastTimer;

export function toast(text, tone = "") {
  const box = document.getElementById("toast");
  Object.assign(box, { textContent: text, className: tone, hidden: false });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (box.hidden = true), TOAST_MS);
}

/** The text that was entered, or null if the question was dismissed. */
export function ask({ question, label, value = "", required = false }) {
  const dialog = document.getElementById("ask");
  const input = dialog.querySelector("input");
  dialog.querySelector("h2").textContent = question;
  dialog.querySelector("label span").textContent = label;
  Object.assign(input, { value, required });
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    // The event of an earlier closing may come after the dialog has opened again.
    dialog.onclose = () => dialog.open || resolve(dialog.returnValue ? input.value.trim() : null);
  });
}

/** The name that changes are recorded under. This browser remembers it. */
export async function who({ again = false } = {}) {
  const value = localStorage.name ?? "";
  if (value && !again) return value;
  const label = "Your name is recorded with each change";
  const name = await ask({ question: "Who is at the console?", label, value, required: true });
  if (name) localStorage.name = name;
  showName();
  return name;
}

function showName() {
  const button = document.querySelector("#who span");
  if (button && localStorage.name) button.textContent = localStorage.name;
}

export async function checked(request) {
  const response = await request.catch(() => {
    throw new Error("The console does not answer.");
  });
  if (response.ok) return response;
  const { detail } = await response.json().catch(() => ({ detail: response.statusText }));
  throw new Error(detail);
}

export function post(address, body) {
  const headers = { "Content-Type": "application/json" };
  return checked(fetch(address, { method: "POST", headers, body: JSON.stringify(body) }));
}

showName();
