// The view is kept in the address and nowhere else, so a link, a reload, Back and Forward all show the same.
const isNumber = text => Number.isFinite(Number(text));
const isWhole = text => /^\d{1,15}$/.test(text);
const isOneOf = (...names) => text => names.includes(text);
const isOrderBy = (...columns) => text => columns.includes(text.replace(/^-/, "")); // a minus sign means descending
const cellButton = query => [...document.querySelectorAll(".cell[data-cell]")].find(each => each.dataset.cell === query);

// Each part of the view, with the test of its value. A value that fails is left out.
const VIEW = {
  order: isOrderBy("name", "success", "return", "episodes", "errors"), // of the tables of results
  find: () => true,
  outcome: isOneOf("succeeded", "failed", "terminated", "truncated", "error"),
  low: isNumber,
  high: isNumber,
  group: isWhole,
  cell: cellButton,
  sort: isOrderBy("episode", "return", "outcome", "group", "length", "seed", "worker"),
  page: text => isWhole(text) && Number(text) > 1,
  episode: isWhole, // the one in the player
};

function readView() {
  const query = new URLSearchParams(location.search);
  const valueOf = (name, isValid) => (query.get(name) && isValid(query.get(name)) ? query.get(name) : "");
  return Object.fromEntries(Object.entries(VIEW).map(([name, isValid]) => [name, valueOf(name, isValid)]));
}

// All the keys that are typed into one field in a row make one step of the history.
function writeView(changes, { section = location.hash, typing = null, replace = false } = {}) {
  const url = new URL(location), parts = Object.entries({ ...readView(), ...changes });
  url.search = new URLSearchParams(parts.filter(([name, value]) => value !== "" && VIEW[name](`${value}`)));
  url.hash = section;
  if (url.href === location.href) return;
  if (replace || (typing && history.state?.typing === typing)) history.replaceState(history.state, "", url);
  else history.pushState({ typing }, "", url);
}
