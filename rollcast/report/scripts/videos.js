// The videos on the page load and play while they are in sight, unless the reader has paused them.
const SECONDS_AFTER_DISPLACEMENT = 30;
const videoStates = new Map();
const start = video => video.play().catch(() => { /* it was paused or replaced first */ });

async function load(video, state) {
  const path = versions.get(video).getAttribute("src");
  state.isLoaded = true;
  try {
    // While a run goes on, its videos are renamed and deleted. A copy in memory plays on.
    video.src = data.served && data.state === "running" ? URL.createObjectURL(await (await ask(path)).blob()) : path;
    video.preload = "metadata";
    if (state.isInSight && !state.isPaused) start(video);
  } catch {
    state.isLoaded = false;
  }
}

const sight = new IntersectionObserver(changes => {
  for (const { target: video, isIntersecting } of changes) {
    const state = videoStates.get(video);
    if (!state || state.isInSight === isIntersecting) continue;
    state.isInSight = isIntersecting;
    if (!isIntersecting) {
      if (video.played.length) state.isPaused = video.paused;
      video.pause();
    } else if (!state.isLoaded) load(video, state);
    else if (!state.isPaused) start(video);
  }
});

function adopt(video) {
  const state = { isInSight: false, isPaused: matchMedia("(prefers-reduced-motion: reduce)").matches };
  videoStates.set(video, state);
  video.muted = true;
  video.onerror = () => (state.isLoaded = false);
  video.onpointerdown = video.onfocus = () => (state.wasTouched = true);
  sight.observe(video);
  const branch = video.closest(".branch"), last = Number(branch?.dataset.lastPoint);
  if (last) followPlayhead(video, branch.querySelector(".chart"), Number(branch.dataset.steps), last);
}

// Called after each update of the page.
function trackVideos() {
  for (const video of document.querySelectorAll(".video-card video")) if (!videoStates.has(video)) adopt(video);
  for (const [video, state] of videoStates) {
    if (video.isConnected) {
      if (state.isInSight && !state.isLoaded) load(video, state);
    } else {
      sight.unobserve(video);
      URL.revokeObjectURL(video.src);
      videoStates.delete(video);
    }
  }
}

// A video that has lost its rank stays while it is in sight: for a while, or for good if the reader has touched it.
function holdsWatchedVideo(element) {
  const seconds = (Date.now() - (element.dataset.outdated ?? Date.now())) / 1000;
  return [...element.querySelectorAll("video")].some(video => {
    const state = videoStates.get(video), mayStay = seconds < Math.max(SECONDS_AFTER_DISPLACEMENT, video.duration);
    return state?.isInSight && video.readyState > 0 && (mayStay || state.wasTouched || video.paused);
  });
}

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
  followSteps(video, length, step => {
    marks.forEach(mark => mark(step));
    charts.dataset.step = step;
  });
}

function followSteps(video, length, show) {
  if (!video.isConnected || !video.play) return;
  // T steps make T + 1 frames.
  show(Math.min(length, Math.floor((video.currentTime / video.duration) * (length + 1) + 1e-6) || 0));
  requestAnimationFrame(() => followSteps(video, length, show));
}
