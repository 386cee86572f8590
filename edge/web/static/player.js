// The player's controls: transport, waveform gestures, the legend and keyboard shortcuts.

import { addListener, createElement, getElement, setText } from "./dom.js";
import { formatError, formatTime } from "./format.js";
import { Playback } from "./playback.js";
import { getSelectedSpan, resetSelection, setSelectedSpan } from "./selection.js";
import { Waveform } from "./waveform.js";

const SKIP_SECONDS = 5;
const DRAG_THRESHOLD_PIXELS = 4;
const MIN_BUFFERED_SECONDS = 3;
const MAX_LISTED_SPANS = 8;
const SPAN_DESCRIPTIONS = {
  lost: ["Lost", "It cannot be recovered, and plays as silence."],
  dropout: ["Dropout", "The microphone delivered nothing."],
  rescued: ["Rescued", "The optics failed, so the recorder stored the audio without them. It is signed, but not attested."],
  unattested: ["Unattested", "It is signed, but not proved to have passed through the mask."],
};
const canvas = getElement("waveform");
const speedSelect = getElement("speed");
const darkThemeQuery = matchMedia("(prefers-color-scheme: dark)");
let playback = null;
let waveform = null;
let dragOrigin = null;
let renderedState = "";

// It dispatches "position", with the seconds as its detail.
export const playerEvents = new EventTarget();
export const isPlaying = () => playback?.isPlaying ?? false;

export function closePlayer() {
  playback?.close();
  waveform?.close();
  playback = waveform = null;
}

/** Show `row`. With `startSeconds`, play from there before any of the waveform is requested. */
export function openPlayer(row, startSeconds) {
  closePlayer();
  getElement("player").hidden = !row.duration_seconds;
  if (!row.duration_seconds) return;
  const showError = (error) => error.name === "AbortError" || setText("player-error", formatError(error));
  playback = new Playback(row, showError);
  playback.speed = Number(speedSelect.value);
  waveform = new Waveform(canvas, row);
  renderedState = "";
  getElement("position").max = row.duration_seconds;
  setText("player-error", "");
  resetSelection(row);
  renderLegend();
  if (startSeconds !== undefined) playFrom(startSeconds);
  const shouldYield = () =>
    isPlaying() &&
    playback.bufferedSeconds < MIN_BUFFERED_SECONDS &&
    playback.positionSeconds < row.duration_seconds - MIN_BUFFERED_SECONDS * playback.speed;
  waveform.loadWindows(shouldYield, renderLegend).catch(showError);
}

export function playFrom(seconds) {
  playback?.pause();
  playback?.seek(seconds);
  playback?.play();
}

const togglePlayback = () => (playback.isPlaying ? playback.pause() : playback.play());
const skipBy = (seconds) => playback.seek(playback.positionSeconds + seconds);

function stepSpeed(step) {
  const lastIndex = speedSelect.length - 1;
  speedSelect.selectedIndex = Math.min(Math.max(speedSelect.selectedIndex + step, 0), lastIndex);
  playback.setSpeed(Number(speedSelect.value));
}

function renderLegend() {
  const createLink = ([start, end]) =>
    createElement(
      "button",
      { className: "link", onclick: () => playback.seek(start) },
      `${formatTime(start, 1)}–${formatTime(end, 1)}`,
    );
  const items = Object.entries(waveform?.spans ?? {}).map(([type, spans]) => {
    const [label, explanation] = SPAN_DESCRIPTIONS[type];
    const omittedCount = spans.length - MAX_LISTED_SPANS;
    return createElement(
      "li",
      { className: type },
      createElement("b", {}, label),
      ...spans.slice(0, MAX_LISTED_SPANS).map(createLink),
      createElement("span", {}, omittedCount > 0 ? ` and ${omittedCount} more. ` : " ", explanation),
    );
  });
  const legend = getElement("legend");
  // Replacing unchanged items would take the focus from them.
  if (items.map((item) => item.textContent).join("") !== legend.textContent) {
    legend.replaceChildren(...items);
  }
}

function renderFrame() {
  requestAnimationFrame(renderFrame);
  if (!playback) return;
  const { positionSeconds, row } = playback;
  const selection = getSelectedSpan();
  const isBuffering = playback.isPlaying && !playback.bufferedSeconds;
  const state = [
    [positionSeconds, selection, playback.isPlaying, isBuffering],
    [waveform.loadedWindowCount, waveform.viewSeconds, canvas.clientWidth, darkThemeQuery.matches],
  ].join();
  if (state === renderedState) return;
  renderedState = state;
  if (!dragOrigin) waveform.revealTime(positionSeconds);
  waveform.draw(positionSeconds, selection);
  const timeText = `${formatTime(positionSeconds)} / ${formatTime(row.duration_seconds)}`;
  const ariaValueText = timeText.replace("/", "of");
  Object.assign(getElement("position"), { value: positionSeconds, ariaValueText });
  setText("time", timeText);
  setText("play", playback.isPlaying ? "Pause" : "Play");
  setText("player-status", isBuffering || !waveform.loadedWindowCount ? "Decoding…" : "");
  playerEvents.dispatchEvent(new CustomEvent("position", { detail: positionSeconds }));
}

addListener("play", "click", togglePlayback);
addListener("skip-back", "click", () => skipBy(-SKIP_SECONDS));
addListener("skip-forward", "click", () => skipBy(SKIP_SECONDS));
addListener("speed", "change", () => stepSpeed(0));
addListener("zoom-in", "click", () => waveform.zoomView(1 / 3, playback.positionSeconds));
addListener("zoom-out", "click", () => waveform.zoomView(3, playback.positionSeconds));

// Dragging the slider pauses, so that only its final position is decoded.
let shouldResume = false;
addListener("position", "input", (event) => {
  shouldResume ||= playback.isPlaying;
  playback.pause();
  playback.seek(event.target.valueAsNumber);
});
addListener("position", "change", () => {
  if (shouldResume && playback.positionSeconds < playback.row.duration_seconds) playback.play();
  shouldResume = false;
});

addListener("waveform", "pointerdown", (event) => {
  if (event.button !== 0) return;
  canvas.setPointerCapture(event.pointerId);
  dragOrigin = { x: event.clientX, seconds: waveform.getPointerSeconds(event), hasMoved: false };
});
addListener("waveform", "pointermove", (event) => {
  if (!dragOrigin) return;
  dragOrigin.hasMoved ||= Math.abs(event.clientX - dragOrigin.x) > DRAG_THRESHOLD_PIXELS;
  const bounds = [dragOrigin.seconds, waveform.getPointerSeconds(event)];
  if (dragOrigin.hasMoved) setSelectedSpan(Math.min(...bounds), Math.max(...bounds));
});
addListener("waveform", "pointerup", () => {
  if (dragOrigin && !dragOrigin.hasMoved) playFrom(dragOrigin.seconds);
});
addListener("waveform", "lostpointercapture", () => (dragOrigin = null));

const SHORTCUTS = {
  " ": togglePlayback,
  arrowleft: () => skipBy(-SKIP_SECONDS),
  arrowright: () => skipBy(SKIP_SECONDS),
  i: () => setSelectedSpan(playback.positionSeconds, undefined),
  o: () => setSelectedSpan(undefined, playback.positionSeconds),
  "[": () => stepSpeed(-1),
  "]": () => stepSpeed(1),
};
addEventListener("keydown", (event) => {
  const { target, key, ctrlKey, metaKey, altKey } = event;
  const action = SHORTCUTS[key?.toLowerCase()];
  if (!playback || !action || ctrlKey || metaKey || altKey) return;
  if (target.closest("dialog, textarea, select, input:not([type=range])")) return;
  if (key === " " && target.closest("button")) return;
  event.preventDefault();
  action();
});
requestAnimationFrame(renderFrame);
