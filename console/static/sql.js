// The SQL box.
import { post } from "./actions.js";

const [form, box, status, answer] = ["query", "sql", "status", "answer"].map((id) => document.getElementById(id));
const isNumber = (text) => /^-?\d+(\.\d+)?(e[-+]?\d+)?$/.test(text);

function show({ columns, rows, more }) {
  const numeric = columns.map((_, at) => rows.every((row) => row[at] === null || isNumber(row[at])));
  const table = document.createElement("table");
  const add = (section, kind, texts) =>
    section.insertRow().append(
      ...texts.map((text, at) => {
        const className = `${numeric[at] ? "number" : ""} ${text === null ? "faint" : ""}`;
        return Object.assign(document.createElement(kind), { textContent: text ?? "NULL", title: text ?? "", className });
      }),
    );
  add(table.createTHead(), "th", columns);
  const body = table.createTBody();
  for (const row of rows) add(body, "td", row);
  answer.replaceChildren(table);
  const count = `${rows.length.toLocaleString()} row${rows.length === 1 ? "" : "s"}`;
  return more ? `The first ${count}. Download the CSV for more.` : count;
}

async function download(response) {
  const href = URL.createObjectURL(await response.blob());
  Object.assign(document.createElement("a"), { href, download: "normalworld.csv" }).click();
  URL.revokeObjectURL(href);
  return "Downloaded.";
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  const csv = event.submitter?.id === "csv";
  const buttons = form.querySelectorAll("button");
  if (buttons[0].disabled) return;
  buttons.forEach((button) => (button.disabled = true));
  Object.assign(status, { className: "faint", textContent: "Running…" });
  sessionStorage.sql = box.value;
  try {
    const response = await post(csv ? "/api/sql.csv" : "/api/sql", { sql: box.value });
    status.textContent = csv ? await download(response) : show(await response.json());
  } catch (error) {
    answer.replaceChildren();
    Object.assign(status, { className: "alert bad", textContent: error.message });
  }
  buttons.forEach((button) => (button.disabled = false));
});

box.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
});
for (const recipe of document.querySelectorAll("[data-sql]")) {
  recipe.addEventListener("click", () => {
    box.value = recipe.dataset.sql;
    form.requestSubmit();
    form.scrollIntoView({ block: "nearest" });
  });
}
box.value = sessionStorage.sql ?? box.value;
