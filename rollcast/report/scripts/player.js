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
    if (isPlayable(path)) return showReadout(showScreen(fileUrl(path), `Episode ${episode}`), row.length, []);
    if (row.outcome === "error") return tell(row.details);
    return tell(`${path ? `Browsers do not play its video, ${path}.` : "It has no video here."} ${howToView()}`);
  }
  tell("Rendering…");
  const shown = await render("./", episode, signal);
  signal.throwIfAborted();
  tell(shown.problem ?? "");
  byId("curves").innerHTML = shown.curves;
  if (!shown.video) return;
  const video = showScreen(fileUrl(shown.video), `Episode ${episode}`);
  followPlayhead(video, byId("curves"), shown.length);
  showReadout(video, shown.length, shown.rewards);
}

function showReadout(video, length, rewards) {
  let total = 0;
  const sums = rewards.map(reward => (total += reward));
  followSteps(video, length, step => {
    const earned = step - 1 in rewards && `reward ${formatted(rewards[step - 1], 2)} · sum so far ${formatted(sums[step - 1], 2)}`;
    byId("readout").textContent = joined([`step ${formatted(step)} of ${formatted(length)}`, earned]);
  });
}

async function copyLink(button) {
  button.textContent = await navigator.clipboard?.writeText(location.href).then(() => "Copied", () => "") || "Copy it from the address bar";
}

// Whatever the reader does to one of two videos, the other does too. The shorter one waits at its end.
function playTogether(videos) {
  for (const video of videos) {
    const others = videos.filter(each => each !== video), isAtEnd = each => each.currentTime >= each.duration;
    video.loop = false;
    video.onended = () => videos.every(each => each.ended) && videos.forEach(start);
    video.onpause = () => video.ended || others.forEach(each => each.pause());
    video.onplay = () => others.filter(each => !each.ended).forEach(start);
    video.onseeking = () => {
      for (const other of isAtEnd(video) && others.some(each => each.currentTime > video.currentTime) ? [] : others) {
        const time = Math.min(video.currentTime, other.duration), wasWaiting = other.ended && !video.paused;
        if (Math.abs(other.currentTime - time) > 0.05) other.currentTime = time;
        if (wasWaiting && time < other.duration) start(other);
      }
    };
    start(video);
  }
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
  playTogether(videos);
}

// With no episode, the player is closed.
function showPlayer(episode) {
  if (!episode) byId("player").close();
  else if (!byId("player").open) byId("player").showModal();
  if (playing?.episode === episode && !playing.hasFailed) return;
  playing?.requests.abort();
  const own = (playing = { episode, requests: new AbortController() });
  for (const id of ["player-facts", "player-note", "screen", "curves", "readout"]) byId(id).replaceChildren();
  byId("copy-link").textContent = "Copy link";
  if (!episode) return;
  byId("player-title").textContent = `Episode ${episode}`;
  (data.pairs ? playPair : playEpisode)(episode, own.requests.signal).catch(error => {
    own.hasFailed = true;
    if (own === playing) tell(error.message);
  });
}
