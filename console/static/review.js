// The review page: the explanation of the part on show, and the keys that label it.
import { checked, post, toast, who } from "./actions.js";

const { line } = document.getElementById("review").dataset;
const part = document.getElementById("part");
// The labels given in this tab, each with what it replaced and the page that it was given on.
const place = `labels of ${line}`;
const given = JSON.parse(sessionStorage[place] ?? "[]");
let busy = false;

async function label(feedback, { remembered, said, next }) {
  if (busy) return;
  busy = true;
  try {
    const by = await who();
    if (by) {
      await post("/api/feedback", { ...feedback, by });
      sessionStorage[place] = JSON.stringify(remembered);
      sessionStorage.said = said;
      return location.assign(next);
    }
  } catch (error) {
    toast(error.message, "bad");
  }
  busy = false;
}

function mark(word) {
  const before = JSON.parse(part.dataset.feedback);
  const remembered = [...given, { before, address: part.dataset.address }];
  label({ ...before, label: word }, { remembered, said: `Marked ${word}.`, next: part.dataset.next });
}

function undo() {
  const { before, address } = given.at(-1);
  label(before, { remembered: given.slice(0, -1), said: "Label taken back.", next: address });
}

async function explain() {
  const caption = document.getElementById("heat-caption");
  try {
    const why = await (await checked(fetch(part.dataset.explanation))).json();
    document.getElementById("heat").src = why.heat;
    document.getElementById("nearest").src = why.nearest;
    document.getElementById("nearest-name").textContent = why.nearest_name;
    caption.textContent = "Where it differs";
  } catch (error) {
    caption.textContent = `No heat map: ${error.message}`;
  }
}

document.addEventListener("keydown", (event) => {
  if (event.repeat || event.ctrlKey || event.metaKey || event.altKey) return;
  if (document.querySelector("dialog[open]")) return;
  const pressed = [...document.querySelectorAll("[aria-keyshortcuts]")].find((control) =>
    control.ariaKeyShortcuts.toLowerCase().split(" ").includes(event.key.toLowerCase()),
  );
  if (!pressed) return;
  event.preventDefault();
  pressed.click();
});

// A page that the Back button restores would still be busy, and show a label that has changed since.
addEventListener("pageshow", (event) => event.persisted && location.reload());

Object.assign(document.getElementById("undo"), { disabled: !given.length, onclick: undo });
for (const button of document.querySelectorAll("[data-mark]")) {
  Object.assign(button, { disabled: false, onclick: () => mark(button.dataset.mark) });
}
if (sessionStorage.said) toast(sessionStorage.said);
sessionStorage.removeItem("said");
if (part) explain();
