"use strict";
// Whatever comes from a run is set as text. Only the server's own templates and charts are parsed as markup.
const byId = id => document.getElementById(id);
const make = (tag, properties = {}) => Object.assign(document.createElement(tag), properties);
const fileUrl = (path, folder = "./") => folder + path.split("/").map(encodeURIComponent).join("/");
const formatted = (value, digits = 0) =>
  value?.toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits }) ?? "";
const readData = page => JSON.parse(page.getElementById("data").textContent);
let data = readData(document);

const NO_ANSWER = "The server does not answer. Trying again…";
const LONGEST_WAIT = 60_000; // in milliseconds, for anything but a video

async function ask(url, options = { signal: AbortSignal.timeout(LONGEST_WAIT) }) {
  const reply = await fetch(url, options).catch(() => Promise.reject(new Error(NO_ANSWER)));
  if (!reply.ok) throw new Error(await reply.text());
  return reply;
}
