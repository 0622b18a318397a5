// Puts the view into the tables of a version of the page, before that version is shown.
function markOrder(table, order) {
  const heading = [...table.tHead.rows[0].cells].find(each => each.dataset.column === order.replace("-", ""));
  heading?.setAttribute("aria-sort", order.startsWith("-") ? "descending" : "ascending");
  return heading;
}

function sortResults(table, order) {
  const heading = markOrder(table, order), descending = order.startsWith("-");
  if (!heading) return;
  table.closest("[data-key]").querySelector(".default-order").hidden = true;
  const names = new Intl.Collator("en", { numeric: true });
  const valueOf = cell => (cell.dataset.value ? Number(cell.dataset.value) : null);
  table.tBodies[0].replaceChildren(...[...table.tBodies[0].rows].sort((...rows) => {
    const [a, b] = rows.map(row => row.cells[heading.cellIndex]);
    if ("value" in a.dataset) return inOrder(valueOf(a), valueOf(b), descending);
    return names.compare(a.textContent, b.textContent) * (descending ? -1 : 1);
  }));
}

function episodeCell(row, heading) {
  const name = heading.dataset.column, value = row[name], cell = make("td", { className: heading.className });
  if (name === "episode") cell.append(make("button", { type: "button", className: "link", textContent: value }));
  else if (name === "outcome") cell.append(make("span", { className: `badge ${value}`, textContent: value }));
  else cell.textContent = typeof value === "number" ? formatted(value, name === "return" ? 2 : 0) : value;
  if (["group", "values", "details"].includes(name)) cell.title = value;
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
  const count = matches ? `${formatted(offset + 1)} to ${formatted(end)} of ${formatted(matches)}` : none;
  part("matches").textContent = problem ?? (matches === null ? "Searching…" : count);
  part("previous").disabled = offset === 0;
  part("next").disabled = end >= matches;
  const groupName = page.querySelector(`.results [data-group="${view.group}"]`)?.textContent ?? rows[0]?.group ?? "One group";
  Object.assign(part("group"), { hidden: !view.group, textContent: `${groupName} ✕` });
  Object.assign(part("cell"), { hidden: !view.cell, textContent: `${cellButton(view.cell)?.dataset.where ?? ""} ✕` });
}
