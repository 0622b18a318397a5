// Puts the view into the tables of a version of the page, before that version is shown.
function markOrder(table, order) {
  const heading = [...table.tHead.rows[0].cells].find(each => each.dataset.column === order.replace(/^-/, ""));
  heading?.setAttribute("aria-sort", order.startsWith("-") ? "descending" : "ascending");
  return heading;
}

function sortTable(table, order) {
  const heading = markOrder(table, order), descending = order.startsWith("-");
  if (!heading) return;
  table.closest("[data-key]")?.querySelector(".default-order")?.setAttribute("hidden", "");
  const names = new Intl.Collator("en", { numeric: true });
  // A cell such as "1,204.5 [1,100, 1,300]" sorts by its first number.
  const valueOf = cell => [parseFloat(cell.dataset.value ?? cell.textContent.replaceAll(",", ""))].find(Number.isFinite) ?? null;
  table.tBodies[0].replaceChildren(...[...table.tBodies[0].rows].sort((...rows) => {
    const [a, b] = rows.map(row => row.cells[heading.cellIndex]);
    if ("value" in a.dataset || !heading.classList.contains("text")) return inOrder(valueOf(a), valueOf(b), descending);
    return names.compare(a.textContent, b.textContent) * (descending ? -1 : 1);
  }));
}

// On a phone, a wide table's cells wrap, and each shows its heading.
function labelCells(table) {
  const headings = [...table.tHead.rows[0].cells].map(each => each.textContent);
  for (const cell of table.querySelectorAll("td")) cell.dataset.label = headings[cell.cellIndex];
}

function showPairsOf(page, name) {
  const note = page.querySelector("#chosen-case");
  if (!(note && name)) return;
  for (const each of page.querySelectorAll("[data-of-case]")) if (each.dataset.ofCase !== name) each.remove();
  const undo = make("button", { type: "button", textContent: "Show all" });
  undo.dataset.case = "";
  note.append(page.querySelector(".pairs tbody tr") ? `The lists below hold only ${name}. ` : `No listed pair is of ${name}. `, undo);
  note.hidden = false;
}

function episodeCell(row, heading) {
  const name = heading.dataset.column, value = row[name], cell = make("td", { className: heading.className });
  if (name === "episode") cell.append(make("button", { type: "button", className: "link", textContent: value }));
  else if (name === "outcome") cell.append(make("span", { className: `badge ${value}`, textContent: value }));
  else cell.textContent = typeof value === "number" ? formatted(value, name === "return" ? 2 : 0) : value;
  if (["group", "details"].includes(name)) cell.title = value;
  if (name === "seed") cell.classList.add("seed");
  return cell;
}

// `found` has the rows of the latest search that was answered, and the `problem` of a later one that was not.
function fillEpisodes(page, view, { rows, matches, offset, problem }) {
  const part = id => page.querySelector(`#${id}`), table = part("table"), end = offset + rows.length;
  markOrder(table, view.sort || "episode");
  table.classList.toggle("stale", Boolean(problem));
  table.tBodies[0].append(...rows.map(row => {
    const line = make("tr");
    line.dataset.key = line.dataset.episode = row.episode;
    line.append(...[...table.tHead.rows[0].cells].map(heading => episodeCell(row, heading)));
    return line;
  }));
  const none = data.rows?.length < data.total ? "No episode in this file matches, but it holds only some." : "No episode matches.";
  const count = matches ? `${formatted(offset + 1)} to ${formatted(end)} of ${formatted(matches)}${data.rows?.length < data.total ? " in this file" : ""}` : none;
  part("matches").textContent = problem ?? (matches === null ? "Searching…" : count);
  part("previous").disabled = offset === 0;
  part("next").disabled = end >= matches;
  const groupName = page.querySelector(`.results [data-group="${view.group}"]`)?.textContent ?? rows[0]?.group ?? "One group";
  Object.assign(part("group"), { hidden: !view.group, textContent: `${groupName} ✕` });
  Object.assign(part("cell"), { hidden: !view.cell, textContent: `${cellButton(view.cell)?.dataset.where ?? ""} ✕` });
}
