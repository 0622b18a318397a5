// Finds episodes: the server does that in the ledger, and a page from disk in the rows that it holds.
// episode_table.py has the same rules.
const ROWS_AT_ONCE = 25;

function queryFor({ find, outcome, low, high, group, cell, sort, page }) {
  const order = { sort: sort.replace(/^-/, "") || "episode", descending: sort.startsWith("-") };
  const words = find.trim().toLowerCase(), number = words.match(/^(?:episode\s*#?|#)\s*(\d{1,15})$/);
  if (number) return { episode: number[1], ...order, offset: 0 };
  const isName = [...document.querySelectorAll(".results .name")].some(each => each.textContent.trim().toLowerCase() === words);
  if (OUTCOMES.includes(words) && !outcome && !isName) [find, outcome] = ["", words];
  return { text: find, outcome, low, high, group, cell, ...order, offset: ((page || 1) - 1) * ROWS_AT_ONCE };
}

const findEpisodes = async query =>
  data.served ? (await ask(`./-/episodes?${new URLSearchParams(query)}`)).json() : searchOwnRows(query);

// The whole name of a case or a policy finds that alone. In other text, a number matches only a whole number.
function textTest(text) {
  const hasName = row => [row.group, row.case, row.policy].some(name => name?.toLowerCase() === text);
  if (data.rows.some(hasName)) return hasName;
  const before = /^\d/.test(text) ? "(?<![0-9.])" : "";
  const after = /\d$/.test(text) && !/\.\d+$/.test(text) ? "(?!\\.?[0-9])" : "";
  const pattern = new RegExp(before + text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&") + after, "i");
  const details = row => (row.outcome === "error" && /^\d+$/.test(text) ? "" : (row.all_details ?? row.details));
  return row => row.seed === text || [row.group, row.listed ?? "", details(row)].some(each => pattern.test(each));
}

const isInBox = (row, box) =>
  Object.entries(box).every(([key, stretches]) => stretches.some(([low, high]) => low <= row.positions[key] && row.positions[key] < high));
const isInCell = (row, { policy, inside, outside }) =>
  (row.policy ?? "") === policy && isInBox(row, inside) && !outside.some(box => isInBox(row, box));

function searchOwnRows({ text = "", episode, outcome, low, high, group, cell, sort = "episode", descending, offset = 0 }) {
  text = text.trim().toLowerCase();
  const hasText = text ? textTest(text) : () => true, isSought = row => /^\d+$/.test(text) && row.episode === Number(text);
  const key = row => {
    if (sort.startsWith("value:")) return row.positions[sort.slice("value:".length)];
    return sort === "seed" && row.seed !== null ? Number(row.seed) : row[sort === "group" ? "group_number" : sort];
  };
  const rows = data.rows
    .filter(row => (!episode || row.episode === Number(episode)) && (!group || row.group_number === Number(group)))
    .filter(row => !cell || isInCell(row, JSON.parse(cell)))
    .filter(row => !outcome || row.outcome === outcome || row.ending === outcome)
    .filter(row => (!low && !high) || row.return !== null)
    .filter(row => (!low || row.return >= Number(low)) && (!high || row.return <= Number(high)))
    .filter(row => isSought(row) || hasText(row))
    .sort((a, b) => isSought(b) - isSought(a) || inOrder(key(a), key(b), descending) || a.episode - b.episode);
  return { rows: rows.slice(offset, offset + ROWS_AT_ONCE), matches: rows.length };
}

// An unknown value comes last either way.
const inOrder = (x, y, descending) => (x === null) - (y === null) || ((x > y) - (x < y)) * (descending ? -1 : 1);
