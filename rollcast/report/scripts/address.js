// The view is kept in the address and nowhere else, so a link, a reload, Back and Forward all show the same.
const isNumber = text => Number.isFinite(Number(text));
const isWhole = text => /^\d{1,15}$/.test(text);
const isOneOf = (...names) => text => names.includes(text);
const withData = (selector, name, value) => [...document.querySelectorAll(selector)].find(each => each.dataset[name] === value);
const isOrderOf = tables => text => withData(`${tables} th:has(button)`, "column", text.replace(/^-/, "")); // "-" means descending
const cellButton = query => withData(":is(.cell, .region)[data-cell]", "cell", query);

const OUTCOMES = ["succeeded", "failed", "terminated", "truncated", "error"];
// Each part of the view, with the test of its value. A value that fails is left out.
const VIEW = {
  order: isOrderOf(".sortable"), // of any table but that of the episodes
  find: () => true,
  outcome: isOneOf(...OUTCOMES),
  low: isNumber,
  high: isNumber,
  group: isWhole,
  cell: cellButton,
  case: name => withData("button[data-case]", "case", name), // of a comparison
  sort: isOrderOf("#table"),
  page: text => isWhole(text) && Number(text) > 1,
  episode: isWhole, // the one in the player
};

function readView() {
  const query = new URLSearchParams(location.search);
  const valueOf = (name, isValid) => (query.get(name) && isValid(query.get(name)) ? query.get(name) : "");
  return Object.fromEntries(Object.entries(VIEW).map(([name, isValid]) => [name, valueOf(name, isValid)]));
}

// The parts of the address that are left out, so that a whole table is never taken for the part that a link named.
function unreadParts() {
  const parts = [...new URLSearchParams(location.search)], view = readView();
  return parts.filter(([name, value]) => value && name in VIEW && !view[name] && name !== "page").map(([name]) => name);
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
