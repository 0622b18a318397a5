// What is shown follows from two things alone: the server's latest version of the page, and the view in the address.
const inert = document.implementation.createHTMLDocument(); // a copy in it loads no image or video
let latestVersion = inert.importNode(byId("page"), true);
let found = { rows: [], matches: null, offset: 0 };
let latestSearch = null; // its query, and how many episodes the run then had
remember(byId("page"), latestVersion);

function draw() {
  const version = latestVersion.cloneNode(true), view = readView(), focused = document.activeElement;
  version.querySelectorAll("table.sortable").forEach(table => sortTable(table, view.order));
  if (version.querySelector("#table")) fillEpisodes(version, view, found);
  showPairsOf(version, view.case);
  version.querySelectorAll("table.rows").forEach(labelCells);
  const unread = unreadParts(), notice = `The link's ${unread.join(" and ")} does not fit this page, and was left out.`;
  Object.assign(byId("unread"), { hidden: !unread.length, textContent: unread.length ? notice : "" });
  update(byId("page"), version, holdsWatchedVideo);
  if (focused.disabled) focused.parentElement.querySelector("button:enabled")?.focus({ preventScroll: true });
  else if (focused !== document.activeElement) focused.focus({ preventScroll: true });
  trackVideos();
}

async function search() {
  const query = queryFor(readView()), key = JSON.stringify([query, data.total]);
  if (!byId("table") || (key === latestSearch && !found.problem)) return;
  latestSearch = key;
  const answer = await findEpisodes(query).catch(error => ({ problem: error.message }));
  if (key !== latestSearch) return;
  if (query.offset && answer.rows?.length === 0) {
    writeView({ page: Math.ceil(answer.matches / ROWS_AT_ONCE) }, { replace: true });
    return search();
  }
  found = answer.problem ? { ...found, ...answer } : { ...answer, offset: query.offset };
  draw();
}

function showView() {
  const view = readView();
  for (const field of byId("filters")?.querySelectorAll("[name]") ?? []) {
    // A number that is half typed, such as "-", has no value yet, and must not be wiped.
    if (field.value !== view[field.name]) field.value = view[field.name];
  }
  if (data.identity !== "list") showPlayer(view.episode);
  draw();
  return search();
}

function changeView(changes, options) {
  writeView(changes, options);
  showView();
}

const NO_FILTERS = { find: "", outcome: "", low: "", high: "", group: "", cell: "" };
const changeEpisodes = (changes, options) => changeView({ page: "", ...changes }, { section: "#episodes", ...options });

// The first click sorts in the order that is most often wanted, and the next one reverses it.
function nextOrder(heading, isDescendingFirst) {
  const was = heading.getAttribute("aria-sort"), descending = was ? was === "ascending" : isDescendingFirst;
  return (descending ? "-" : "") + heading.dataset.column;
}

function turnPage(by) {
  const wanted = Number(readView().page || 1) + by;
  changeEpisodes({ page: Math.max(1, Math.min(wanted, Math.ceil(found.matches / ROWS_AT_ONCE))) });
  byId("episodes").scrollIntoView();
}

// The theme follows the system until the button is pressed.
const theme = document.documentElement.dataset;
try { theme.theme = localStorage.rollcastTheme ?? ""; } catch { /* storage is switched off */ }
function switchTheme() {
  const isDark = theme.theme ? theme.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  theme.theme = isDark ? "light" : "dark";
  try { localStorage.rollcastTheme = theme.theme; } catch { /* as above */ }
}

document.onclick = ({ target }) => {
  const { episode } = target.closest("[data-episode]")?.dataset ?? {}, heading = target.closest("th:has(button)");
  const choice = target.closest(".results tbody tr")?.querySelector("button, a") ?? target;
  const filter = ["group", "cell"].find(name => name in choice.dataset);
  if (target.closest(".seed")) return; // it is there to be selected and copied
  if (episode) changeView({ episode });
  else if ("case" in target.dataset) {
    changeView({ case: target.dataset.case });
    byId("chosen-case").scrollIntoView();
  } else if (target.id === "copy-link") copyLink(target);
  else if (filter) {
    // Choosing a group or a cell lists all its episodes. Removing one leaves the other filters.
    changeEpisodes({ ...(choice.dataset[filter] && NO_FILTERS), [filter]: choice.dataset[filter] });
    byId("episodes").focus({ preventScroll: true });
    byId("episodes").scrollIntoView();
  } else if (choice !== target) choice.click(); // a row that leads to another page
  else if (heading?.closest(".sortable")) changeView({ order: nextOrder(heading, heading.dataset.column === "errors") }, { section: `#${heading.closest("section").id}` });
  else if (heading) changeEpisodes({ sort: nextOrder(heading, heading.dataset.column === "return") });
  else if (target.id === "previous") turnPage(-1);
  else if (target.id === "next") turnPage(1);
  else if (target.id === "theme") switchTheme();
};
byId("filters")?.addEventListener("input", ({ target }) => changeEpisodes({ [target.name]: target.value }, { typing: target.tagName === "INPUT" && target.name }));
byId("filters")?.addEventListener("submit", event => event.preventDefault());
byId("player").onclose = () => byId("player").open || changeView({ episode: "" });
window.onpopstate = showView;

async function refresh() {
  const page = new DOMParser().parseFromString(await (await ask("./")).text(), "text/html");
  const latestData = readData(page);
  if (latestData.identity !== data.identity) return location.reload(); // the folder now holds another run
  [data, latestVersion] = [latestData, page.getElementById("page")];
  draw();
  if (playing?.hasFailed && byId("player").open) showPlayer(playing.episode);
  await search();
}

async function keepCurrent() {
  const began = performance.now();
  const problem = document.hidden ? "" : await refresh().then(() => "", error => error.message);
  Object.assign(byId("offline"), { hidden: !problem, textContent: problem });
  const pause = problem ? 1500 : Math.max(data.state === "running" ? 1500 : 5000, 5 * (performance.now() - began));
  setTimeout(keepCurrent, pause);
}

// The table's rows make the page longer, and only then can the address's section come to the top.
showView().then(() => performance.getEntriesByType("navigation")[0]?.type === "navigate" && byId(location.hash.slice(1))?.scrollIntoView());
if (data.served) setTimeout(keepCurrent, 1500);
