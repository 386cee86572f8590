// Loads a recording's peaks and marked spans window by window, and draws the visible range.

import { buildSpanPath, requestJson } from "./api.js";
import { sleep } from "./dom.js";
import { formatTime } from "./format.js";

const PEAKS_PER_SECOND = 50;
const WINDOW_SECONDS = 10;
const INITIAL_VIEW_SECONDS = 120;
const MIN_VIEW_SECONDS = 4;
const BAR_PITCH = 3;
const AXIS_HEIGHT = 20;
const TICK_SECONDS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 1800, 3600, 21600, 86400];
const SPAN_COLORS = { lost: "danger", dropout: "danger", rescued: "warning", unattested: "unattested" };

export class Waveform {
  // Maps a span type to its sorted [start, end] pairs, in seconds.
  spans = {};
  viewStartSeconds = 0;
  #peaksByWindow = new Map();
  #maxPeak = 16;
  #controller = new AbortController();

  constructor(canvas, row) {
    Object.assign(this, { canvas, row });
    this.viewSeconds = Math.min(row.duration_seconds, INITIAL_VIEW_SECONDS);
  }

  get loadedWindowCount() {
    return this.#peaksByWindow.size;
  }

  close() {
    this.#controller.abort();
  }

  /** Load every window, starting at the view. Decoding competes with playback, so it yields. */
  async loadWindows(shouldYield, onLoad) {
    const { signal } = this.#controller;
    const durationSeconds = this.row.duration_seconds;
    const windowCount = Math.ceil((durationSeconds - 0.001) / WINDOW_SECONDS);
    while (this.loadedWindowCount < windowCount && !signal.aborted) {
      if (shouldYield()) {
        await sleep(100);
        continue;
      }
      let index = Math.floor(this.viewStartSeconds / WINDOW_SECONDS) % windowCount;
      while (this.#peaksByWindow.has(index)) index = (index + 1) % windowCount;
      const endSeconds = Math.min((index + 1) * WINDOW_SECONDS, durationSeconds);
      const path = buildSpanPath(this.row, "waveform", index * WINDOW_SECONDS, endSeconds);
      const { peaks, spans } = await requestJson("GET", path, undefined, signal);
      this.#peaksByWindow.set(index, Uint8Array.from(peaks));
      this.#maxPeak = Math.max(this.#maxPeak, ...peaks);
      for (const [type, added] of Object.entries(spans)) {
        if (added.length) this.spans[type] = mergeSpans([...(this.spans[type] ?? []), ...added]);
      }
      onLoad();
    }
  }

  zoomView(factor, centerSeconds) {
    const requestedSeconds = Math.max(this.viewSeconds * factor, MIN_VIEW_SECONDS);
    this.viewSeconds = Math.min(requestedSeconds, this.row.duration_seconds);
    this.#moveView(centerSeconds - this.viewSeconds / 2);
  }

  revealTime(seconds) {
    const offset = seconds - this.viewStartSeconds;
    if (offset < 0 || offset > this.viewSeconds) this.#moveView(seconds - this.viewSeconds / 10);
  }

  getPointerSeconds(event) {
    const { left, width } = this.canvas.getBoundingClientRect();
    const fraction = Math.min(Math.max((event.clientX - left) / width, 0), 1);
    return this.viewStartSeconds + fraction * this.viewSeconds;
  }

  draw(positionSeconds, selection) {
    const { canvas, viewStartSeconds, viewSeconds } = this;
    const { clientWidth: width, clientHeight: canvasHeight } = canvas;
    if (!width) return;
    canvas.width = width * devicePixelRatio;
    canvas.height = canvasHeight * devicePixelRatio;
    const context = canvas.getContext("2d");
    context.scale(devicePixelRatio, devicePixelRatio);
    const height = canvasHeight - AXIS_HEIGHT;
    const toX = (seconds) => ((seconds - viewStartSeconds) / viewSeconds) * width;
    const setColor = (name, alpha = 1) => {
      // A canvas cannot resolve light-dark(), so the color is read from a computed style.
      canvas.style.color = `var(--${name})`;
      context.fillStyle = getComputedStyle(canvas).color;
      context.globalAlpha = alpha;
    };
    const fillSpan = ([start, end], top, spanHeight) =>
      context.fillRect(toX(start), top, Math.max(toX(end) - toX(start), 2), spanHeight);

    for (const [type, spans] of Object.entries(this.spans)) {
      setColor(SPAN_COLORS[type], 0.18);
      for (const span of spans) fillSpan(span, 0, height);
      context.globalAlpha = 1;
      for (const span of spans) fillSpan(span, height - 4, 4);
    }
    setColor("accent", 0.2);
    if (selection) fillSpan(selection, 0, height);
    setColor("accent");
    const barSeconds = (viewSeconds * BAR_PITCH) / width;
    let isPlayed = true;
    for (let x = 0; x < width; x += BAR_PITCH) {
      const seconds = viewStartSeconds + (x / width) * viewSeconds;
      if (isPlayed && seconds >= positionSeconds) {
        isPlayed = false;
        setColor("muted", 0.65);
      }
      if (!this.#peaksByWindow.has(Math.floor(seconds / WINDOW_SECONDS))) {
        // A faint band tells audio that is not decoded yet from silence.
        context.save();
        context.globalAlpha = 0.14;
        context.fillRect(x, height / 3, BAR_PITCH, height / 3);
        context.restore();
        continue;
      }
      const level = this.#findPeak(seconds, seconds + barSeconds) / this.#maxPeak;
      const barHeight = Math.max(level ** 0.7 * (height - 12), 1);
      context.fillRect(x, (height - barHeight) / 2, BAR_PITCH - 1, barHeight);
    }
    setColor("text");
    context.fillRect(Math.min(toX(positionSeconds), width - 2), 0, 2, height);
    setColor("muted");
    context.font = "11px system-ui, sans-serif";
    const step = TICK_SECONDS.find((seconds) => (seconds / viewSeconds) * width > 80) ?? viewSeconds;
    for (let tick = Math.ceil(viewStartSeconds / step) * step; toX(tick) < width - 40; tick += step) {
      context.fillRect(toX(tick), height + 6, 1, 12);
      context.fillText(formatTime(tick), toX(tick) + 5, height + 16);
    }
  }

  #moveView(startSeconds) {
    const maxStartSeconds = this.row.duration_seconds - this.viewSeconds;
    this.viewStartSeconds = Math.max(Math.min(startSeconds, maxStartSeconds), 0);
  }

  #findPeak(startSeconds, endSeconds) {
    const windowSize = WINDOW_SECONDS * PEAKS_PER_SECOND;
    const endIndex = endSeconds * PEAKS_PER_SECOND;
    let peak = 0;
    for (let index = Math.floor(startSeconds * PEAKS_PER_SECOND); index < endIndex; index++) {
      const peaks = this.#peaksByWindow.get(Math.floor(index / windowSize));
      peak = Math.max(peak, peaks?.[index % windowSize] ?? 0);
    }
    return peak;
  }
}

function mergeSpans(spans) {
  const merged = [];
  for (const [start, end] of spans.sort((first, second) => first[0] - second[0])) {
    const last = merged.at(-1);
    if (last && start <= last[1] + 0.001) last[1] = Math.max(last[1], end);
    else merged.push([start, end]);
  }
  return merged;
}
