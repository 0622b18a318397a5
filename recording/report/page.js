"use strict";
// Whatever comes from a run is set as text. Only the server's own templates and charts are parsed as markup.
const byId = id => document.getElementById(id);
const readData = page => JSON.parse(page.getElementById("data").textContent);
const make = (tag, properties = {}) => Object.assign(document.createElement(tag), properties);
const fileUrl = path => "./" + path.split("/").map(encodeURIComponent).join("/");
const formatted = (value, digits = 0) =>
  value?.toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits }) ?? "";
let data = readData(document);

async function ask(url, options) {
  const reply = await fetch(url, options);
  if (!reply.ok) throw new Error(await reply.text());
  return reply;
}

// The theme follows the system until the button is pressed.
const root = document.documentElement;
try { root.dataset.theme = localStorage.rollcastTheme ?? ""; } catch { /* storage is switched off */ }
byId("theme").onclick = () => {
  const dark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.dataset.theme = dark ? "light" : "dark";
  try { localStorage.rollcastTheme = root.dataset.theme; } catch { /* as above */ }
};

// Videos load and play while they are in sight.
const start = video => video.play().catch(() => { /* it was paused or replaced first */ });
const sight = new IntersectionObserver(changes => {
  for (const { target, isIntersecting } of changes) {
    if (!isIntersecting) target.pause();
    else if (matchMedia("(prefers-reduced-motion: reduce)").matches) target.preload = "metadata";
    else start(target);
  }
});
const videosIn = part => part.querySelectorAll(".video-card video");
videosIn(document).forEach(video => sight.observe(video));

// On a busy machine Chromium may never end the seek with which a loop starts again. Only loading it anew helps.
let stalled = new Set();
setInterval(() => {
  const isLoaded = video => video.networkState === video.NETWORK_IDLE && video.buffered.length > 0;
  const seeking = [...document.querySelectorAll("video")].filter(video => video.seeking && !video.paused && isLoaded(video));
  for (const video of seeking.filter(video => stalled.has(video))) {
    video.load();
    start(video);
  }
  stalled = new Set(seeking);
}, 1500);

// The table.
const ROWS_AT_ONCE = 25;
const view = { sort: "episode", descending: false, offset: 0, cell: "" };
let latestSearch = 0, drawnRows = "";

const isInCell = (row, { policy, bins }) =>
  row.policy === policy && bins.every(([key, place, count]) => Math.floor(row.positions[key] * count) === place);

function searchHere({ text, outcome, low, high, sort, descending, offset, cell }) {
  text = text.trim().toLowerCase();
  const key = row => (sort === "seed" && row.seed !== null ? Number(row.seed) : row[sort]);
  const rows = data.rows
    .filter(row => !cell || isInCell(row, JSON.parse(cell)))
    .filter(row => !outcome || row.outcome === outcome || row.ending === outcome)
    .filter(row => (!low && !high) || row.return !== null)
    .filter(row => (!low || row.return >= Number(low)) && (!high || row.return <= Number(high)))
    .filter(row => [`${row.episode}`, row.seed].includes(text) || `${row.group}\n${row.details}`.toLowerCase().includes(text))
    .sort((a, b) => {
      const [x, y] = [key(a), key(b)];
      return (x === null) - (y === null) || ((x > y) - (x < y)) * (descending ? -1 : 1) || a.episode - b.episode;
    });
  return { rows: rows.slice(offset, offset + ROWS_AT_ONCE), matches: rows.length };
}

function cell(row, heading) {
  const name = heading.dataset.column, value = row[name], element = make("td", { className: heading.className });
  if (name === "episode") element.append(make("button", { type: "button", className: "link", textContent: value }));
  else if (name === "outcome") element.append(make("span", { className: `badge ${value}`, textContent: value }));
  else element.textContent = typeof value === "number" ? formatted(value, name === "return" ? 2 : 0) : value;
  if (name === "details" || name === "values") element.title = value;
  return element;
}

async function fillTable() {
  const query = { ...Object.fromEntries(new FormData(byId("filters"))), ...view }, number = ++latestSearch;
  const found = data.served ? await (await ask(`./-/episodes?${new URLSearchParams(query)}`)).json() : searchHere(query);
  if (number !== latestSearch) return;
  const headings = [...byId("table").tHead.rows[0].cells], end = view.offset + found.rows.length;
  for (const each of headings) {
    each.ariaSort = each.dataset.column !== view.sort ? null : view.descending ? "descending" : "ascending";
  }
  if (drawnRows !== (drawnRows = JSON.stringify(found.rows))) {
    const focused = document.activeElement.closest("#table tbody tr")?.dataset.episode;
    byId("table").tBodies[0].replaceChildren(...found.rows.map(row => {
      const line = make("tr");
      line.dataset.episode = row.episode;
      line.append(...headings.map(heading => cell(row, heading)));
      return line;
    }));
    byId("table").querySelector(`[data-episode="${focused}"] button`)?.focus();
  }
  byId("matches").textContent =
    found.matches ? `${formatted(view.offset + 1)} to ${formatted(end)} of ${formatted(found.matches)}` : "No episode matches.";
  byId("previous").disabled = view.offset === 0;
  byId("next").disabled = end >= found.matches;
}

function changeView(changes) {
  Object.assign(view, { offset: 0 }, changes);
  fillTable().catch(error => (byId("matches").textContent = error.message));
}

function showCell({ cell, where }) {
  Object.assign(byId("cell"), { hidden: !cell, textContent: `${where} ✕` });
  changeView({ cell });
  byId("episodes").scrollIntoView();
}

// The player.
let latestEpisode = 0;

// The video shows `length` steps, and the curves in the charts run from step 0 to `last`.
function followPlayhead(video, charts, length, last = length) {
  const marks = [...charts.querySelectorAll("svg")].map(chart => {
    const curve = chart.querySelector(".serie-0 .line, .centre .line"), { x, width } = curve.getBBox();
    const mark = document.createElementNS(chart.namespaceURI, "line");
    mark.setAttribute("class", "playhead");
    mark.setAttribute("y2", chart.querySelector(".plot .background").getAttribute("height"));
    curve.after(mark);
    chart.onclick = event => {
      const place = new DOMPoint(event.clientX, event.clientY).matrixTransform(curve.getScreenCTM().inverse());
      if (video.duration) video.currentTime = Math.min(0.999, Math.max(0, ((place.x - x) / width) * (last / length))) * video.duration;
    };
    return step => mark.setAttribute("transform", `translate(${x + (width * Math.min(step, last)) / last})`);
  });
  (function move() {
    // T steps make T + 1 frames.
    const step = Math.min(length, Math.floor((video.currentTime / video.duration) * (length + 1) + 1e-6) || 0);
    marks.forEach(mark => mark(step));
    charts.dataset.step = step;
    if (video.isConnected) requestAnimationFrame(move);
  })();
}

function followBranchesIn(part) {
  for (const branch of part.querySelectorAll(".branch:has(video)")) {
    const [length, last] = [branch.dataset.steps, branch.dataset.lastPoint].map(Number);
    if (last) followPlayhead(branch.querySelector("video"), branch.querySelector(".chart"), length, last);
  }
}
followBranchesIn(document);

function screen(url) {
  const element = url.endsWith(".gif")
    ? make("img", { src: url, alt: "The episode" })
    : make("video", { src: url, controls: true, muted: true, loop: true, playsInline: true });
  byId("screen").replaceChildren(element);
  if (element.play) start(element);
  return element;
}

async function showEpisode(episode) {
  const number = ++latestEpisode, tell = text => (byId("player-note").textContent = text), path = data.with_video[episode];
  byId("player-title").textContent = `Episode ${episode}`;
  byId("player").showModal();
  if (!data.served) {
    const playable = /\.(mp4|gif)$/.test(path);
    const other = path ? `Browsers do not play its video, ${path}.` : "It has no video here.";
    tell(playable ? "" : `${other} To play it, run: rollcast view ${data.name}`);
    if (playable) screen(fileUrl(path));
    return;
  }
  tell("Rendering…");
  try {
    const shown = await (await ask(`./-/render/${episode}`, { method: "POST" })).json();
    if (number !== latestEpisode) return;
    tell(shown.problem ?? `Return ${formatted(shown.return, 2)} in ${formatted(shown.length)} steps`);
    byId("curves").innerHTML = shown.curves;
    if (shown.video) followPlayhead(screen(fileUrl(shown.video)), byId("curves"), shown.length);
  } catch (error) {
    if (number === latestEpisode) tell(error.message);
  }
}

if (byId("table")) {
  byId("filters").oninput = () => changeView({});
  byId("filters").onsubmit = event => event.preventDefault();
  byId("previous").onclick = () => changeView({ offset: Math.max(0, view.offset - ROWS_AT_ONCE) });
  byId("next").onclick = () => changeView({ offset: view.offset + ROWS_AT_ONCE });
  byId("cell").onclick = () => showCell({ cell: "" });
  byId("player").onclose = () => {
    if (byId("player").open) return; // for another episode already
    latestEpisode++;
    byId("screen").replaceChildren();
    byId("curves").replaceChildren();
  };
  document.onclick = ({ target }) => {
    const episode = target.closest("[data-episode]")?.dataset.episode;
    const sort = target.closest("th:has(button)")?.dataset.column;
    if (episode) showEpisode(episode);
    else if (target.dataset.cell) showCell(target.dataset);
    else if (sort) changeView({ sort, descending: sort === view.sort ? !view.descending : sort === "return" });
  };
  changeView({});
}

// A served page fetches itself again, and swaps only the parts that changed, so that videos play on.
const lastMarkup = new Map([...document.querySelectorAll("[data-live]")].map(part => [part.id, part.innerHTML]));

function swap(fresh) {
  const part = byId(fresh.id);
  if (!part || lastMarkup.get(fresh.id) === fresh.innerHTML) return;
  lastMarkup.set(fresh.id, fresh.innerHTML);
  const places = element => [...element.querySelectorAll("a, button, summary, video, [tabindex]")];
  const focused = places(part).indexOf(document.activeElement);
  const scrolled = [...part.querySelectorAll(".scroll")].map(each => [each.scrollLeft, each.scrollTop]);
  for (const each of fresh.querySelectorAll("details")) each.open = byId(each.id)?.open ?? each.open;
  videosIn(part).forEach(video => sight.unobserve(video));
  part.innerHTML = fresh.innerHTML;
  videosIn(part).forEach(video => sight.observe(video));
  followBranchesIn(part);
  part.querySelectorAll(".scroll").forEach((each, place) => each.scrollTo(...(scrolled[place] ?? [0, 0])));
  places(part)[focused]?.focus({ preventScroll: true });
}

async function refresh() {
  const began = performance.now(), before = data.total;
  try {
    if (!document.hidden) {
      const page = new DOMParser().parseFromString(await (await ask("./")).text(), "text/html");
      data = readData(page);
      page.querySelectorAll("[data-live]").forEach(swap);
      if (data.total !== before) await fillTable();
      byId("offline").hidden = true;
    }
  } catch {
    byId("offline").hidden = false;
  }
  setTimeout(refresh, Math.max(data.state === "running" ? 1500 : 5000, 5 * (performance.now() - began)));
}
if (data.served) setTimeout(refresh, 1500);
