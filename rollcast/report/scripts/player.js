// The player shows one episode of a run, or one pair of a comparison.
let playing = null; // the episode's number, the way to stop its requests, and whether one of them failed
const tell = text => (byId("player-note").textContent = text);
const isPlayable = path => /\.(mp4|gif)$/.test(path);
const joined = facts => facts.filter(Boolean).join(" · ");
const howToView = () => `To play it, run \`rollcast view\` on the folder ${data.name}.`;

function screenFor(url, label) {
  if (url.endsWith(".gif")) return make("img", { src: url, alt: label });
  return make("video", { src: url, ariaLabel: label, controls: true, muted: true, loop: true, playsInline: true });
}

function showScreen(url, label) {
  const element = screenFor(url, label);
  byId("screen").replaceChildren(element);
  if (element.play) start(element);
  return element;
}

// The server gives up a video once nobody waits for it.
const render = async (folder, episode, signal) => (await ask(`${folder}-/render/${episode}`, { method: "POST", signal })).json();

async function playEpisode(episode, signal) {
  const [row] = (await findEpisodes({ episode })).rows, path = data.with_video[episode];
  signal.throwIfAborted();
  if (!row) return tell(data.served ? "The run has no such episode." : `This file does not hold it. ${howToView()}`);
  const result = row.return !== null && `return ${formatted(row.return, 2)} in ${formatted(row.length)} step${row.length === 1 ? "" : "s"}`;
  byId("player-facts").replaceChildren(
    make("span", { className: `badge ${row.outcome}`, textContent: row.outcome }),
    ` ${joined([row.group, row.seed !== null && `seed ${row.seed}`, result, row.values])}`,
  );
  if (!data.served) {
    if (isPlayable(path)) return showScreen(fileUrl(path), `Episode ${episode}`);
    if (row.outcome === "error") return tell(row.details);
    return tell(`${path ? `Browsers do not play its video, ${path}.` : "It has no video here."} ${howToView()}`);
  }
  tell("Rendering…");
  const shown = await render("./", episode, signal);
  signal.throwIfAborted();
  tell(shown.problem ?? "");
  byId("curves").innerHTML = shown.curves;
  if (shown.video) followPlayhead(showScreen(fileUrl(shown.video), `Episode ${episode}`), byId("curves"), shown.length);
}

async function videoOfSide({ side, episode, video }, signal) {
  const folder = data.links[side];
  if (!folder) return { problem: `Run ${side.toUpperCase()} is no longer where it was when it was compared.` };
  if (!data.served) return isPlayable(video) ? { url: fileUrl(video, folder) } : { problem: `It has no video here. ${howToView()}` };
  const shown = await render(folder, episode, signal);
  return shown.video ? { url: fileUrl(shown.video, folder) } : shown;
}

async function playPair(episode, signal) {
  const pair = data.pairs[episode];
  if (!pair) return tell("The comparison does not list this episode.");
  const outcome = success => (success === null ? "" : success ? "succeeded, " : "failed, ");
  const results = pair.sides.map(each => `${each.side.toUpperCase()}: ${outcome(each.success)}return ${formatted(each.return, 2)}`);
  byId("player-facts").textContent = joined([pair.case, `seed ${pair.seed}`, ...results]);
  if (pair.video) return showScreen(fileUrl(pair.video), "A on the left, B on the right");
  tell("Rendering…");
  const sides = await Promise.all(pair.sides.map(side => videoOfSide(side, signal)));
  signal.throwIfAborted();
  const problem = sides.find(side => side.problem)?.problem;
  if (problem) return tell(problem);
  tell("A on the left, B on the right");
  const screens = sides.map((side, place) => screenFor(side.url, "AB"[place])), videos = screens.filter(each => each.play);
  byId("screen").replaceChildren(...screens);
  for (const video of videos) {
    // The shorter one waits at its end, so that they start again together.
    Object.assign(video, { loop: false, onended: () => videos.every(each => each.ended) && videos.forEach(start) });
    start(video);
  }
}

// With no episode, the player is closed.
function showPlayer(episode) {
  if (!episode) byId("player").close();
  else if (!byId("player").open) byId("player").showModal();
  if (playing?.episode === episode && !playing.hasFailed) return;
  playing?.requests.abort();
  const own = (playing = { episode, requests: new AbortController() });
  for (const id of ["player-facts", "player-note", "screen", "curves"]) byId(id).replaceChildren();
  if (!episode) return;
  byId("player-title").textContent = `Episode ${episode}`;
  (data.pairs ? playPair : playEpisode)(episode, own.requests.signal).catch(error => {
    own.hasFailed = true;
    if (own === playing) tell(error.message);
  });
}
