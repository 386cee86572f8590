// Streams a recording through Web Audio. An <audio> element may cache decrypted audio on disk.

import { buildSpanPath, sendRequest } from "./api.js";
import { sleep } from "./dom.js";
import { TimeStretcher } from "./stretch.js";

// The first chunk is short, so that sound starts early. Each later one is twice as long.
const FIRST_CHUNK_SECONDS = 2;
const MAX_CHUNK_SECONDS = 8;
const BUFFER_AHEAD_SECONDS = 12;
const SCHEDULING_MARGIN_SECONDS = 0.02;

export class Playback {
  speed = 1;
  #context = null;
  #controller = null;
  #startSeconds = 0;
  // The scheduled chunks. Times are on the context's clock, and seconds are in the recording.
  #chunks = [];

  constructor(row, onError) {
    Object.assign(this, { row, onError });
  }

  get isPlaying() {
    return this.#controller !== null;
  }

  get bufferedSeconds() {
    return Math.max((this.#chunks.at(-1)?.endTime ?? 0) - (this.#context?.currentTime ?? 0), 0);
  }

  get positionSeconds() {
    const now = this.#context?.currentTime;
    const chunk = this.#chunks.findLast((candidate) => candidate.startTime <= now);
    if (!chunk) return this.#startSeconds;
    return Math.min(chunk.startSeconds + (now - chunk.startTime) * this.speed, chunk.endSeconds);
  }

  play() {
    this.pause();
    if (this.#startSeconds >= this.row.duration_seconds - 0.01) this.#startSeconds = 0;
    this.#context ??= new AudioContext({ sampleRate: this.row.sample_rate });
    const controller = (this.#controller = new AbortController());
    this.#streamChunks(controller.signal)
      .catch((error) => controller.signal.aborted || this.onError(error))
      .finally(() => controller.signal.aborted || this.pause());
  }

  pause() {
    this.#startSeconds = this.positionSeconds;
    this.#controller?.abort();
    this.#controller = null;
    for (const chunk of this.#chunks.splice(0)) chunk.source.stop();
  }

  seek(seconds) {
    const wasPlaying = this.isPlaying;
    this.pause();
    this.#startSeconds = Math.min(Math.max(seconds, 0), this.row.duration_seconds);
    if (wasPlaying && seconds < this.row.duration_seconds - 0.01) this.play();
  }

  setSpeed(speed) {
    this.seek(this.positionSeconds);
    this.speed = speed;
  }

  close() {
    this.pause();
    this.#context?.close();
  }

  async #streamChunks(signal) {
    const { sample_rate: sampleRate, duration_seconds: durationSeconds } = this.row;
    const totalCount = Math.round(durationSeconds * sampleRate);
    let offset = Math.round(this.#startSeconds * sampleRate);
    let chunkSeconds = FIRST_CHUNK_SECONDS;
    let stretcher;
    while (offset < totalCount) {
      const sampleCount = Math.min(chunkSeconds * sampleRate, totalCount - offset);
      const span = [offset / sampleRate, (offset + sampleCount + 0.25) / sampleRate];
      const path = buildSpanPath(this.row, "audio", ...span);
      const response = await sendRequest("GET", path, undefined, signal);
      const pcm = new Int16Array(await response.arrayBuffer());
      signal.throwIfAborted();
      // Audio that is lost at either end of the recording is absent, and plays as silence.
      const samples = Float32Array.from({ length: sampleCount }, (_, i) => (pcm[i] ?? 0) / 32768);
      stretcher ??= new TimeStretcher(sampleRate, this.speed);
      this.#scheduleChunk(stretcher.processSamples(samples), ...span);
      offset += sampleCount;
      chunkSeconds = Math.min(2 * chunkSeconds, MAX_CHUNK_SECONDS);
      while (this.bufferedSeconds > BUFFER_AHEAD_SECONDS && !signal.aborted) await sleep(100);
    }
    while (this.bufferedSeconds > 0 && !signal.aborted) await sleep(50);
  }

  #scheduleChunk(samples, startSeconds, endSeconds) {
    if (!samples.length) return;
    const context = this.#context;
    const buffer = context.createBuffer(1, samples.length, context.sampleRate);
    buffer.copyToChannel(samples, 0);
    const source = new AudioBufferSourceNode(context, { buffer });
    source.connect(context.destination);
    const earliestTime = context.currentTime + SCHEDULING_MARGIN_SECONDS;
    const unalignedTime = Math.max(this.#chunks.at(-1)?.endTime ?? 0, earliestTime);
    const startTime = Math.round(unalignedTime * context.sampleRate) / context.sampleRate;
    source.start(startTime);
    // The last expired chunk stays, since it gives the position until this one starts.
    while (this.#chunks[1]?.endTime < context.currentTime) this.#chunks.shift();
    const endTime = startTime + buffer.duration;
    this.#chunks.push({ source, startTime, endTime, startSeconds, endSeconds });
  }
}
