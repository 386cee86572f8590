// Changes the speed of streamed audio and keeps its pitch, by waveform-similarity overlap-add.

const HOP_SECONDS = 0.016;

export class TimeStretcher {
  #samples = new Float32Array(0);
  // Offsets in #samples: the nominal start of the next frame, and the previous frame's second half.
  #nominalOffset = 0;
  #continuationOffset = 0;

  constructor(sampleRate, speed) {
    this.speed = speed;
    this.hopSize = 2 * Math.round((sampleRate * HOP_SECONDS) / 2);
  }

  /** Append `input`, and return the output that it completes. */
  processSamples(input) {
    if (this.speed === 1) return input;
    const { hopSize } = this;
    const samples = new Float32Array(this.#samples.length + input.length);
    samples.set(this.#samples);
    samples.set(input, this.#samples.length);
    const output = [];
    while (this.#nominalOffset + 3 * hopSize <= samples.length) {
      const offset = this.#findSimilarOffset(samples);
      for (let index = 0; index < hopSize; index++) {
        const weight = index / hopSize;
        const previous = samples[this.#continuationOffset + index];
        output.push(previous * (1 - weight) + samples[offset + index] * weight);
      }
      this.#continuationOffset = offset + hopSize;
      this.#nominalOffset += hopSize * this.speed;
    }
    const firstNeeded = Math.min(this.#continuationOffset, this.#nominalOffset - hopSize);
    const consumedCount = Math.max(Math.floor(firstNeeded), 0);
    this.#samples = samples.slice(consumedCount);
    this.#nominalOffset -= consumedCount;
    this.#continuationOffset -= consumedCount;
    return Float32Array.from(output);
  }

  /** Return the offset within half a hop of the nominal one that best continues the output. */
  #findSimilarOffset(samples) {
    const { hopSize } = this;
    const center = Math.round(this.#nominalOffset);
    let bestOffset = center;
    let bestScore = 0;
    for (let offset = Math.max(center - hopSize / 2, 0); offset <= center + hopSize / 2; offset++) {
      let product = 0;
      let energy = 1e-9;
      for (let index = 0; index < hopSize; index += 2) {
        product += samples[offset + index] * samples[this.#continuationOffset + index];
        energy += samples[offset + index] ** 2;
      }
      const score = product / Math.sqrt(energy);
      if (score > bestScore) [bestScore, bestOffset] = [score, offset];
    }
    return bestOffset;
  }
}
