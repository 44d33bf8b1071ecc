// Plays a reply's chunks back to back and knows how much of each reply was heard.
const FIRST_CUSHION_S = 0.05;
const LARGEST_CUSHION_S = 0.6;

export class Player {
  #context; #output;
  /** @type {{ itemId: string, source: AudioBufferSourceNode | null, buffer: AudioBuffer, start: number, length: number, offset: number }[]} */
  #chunks = [];
  /** The frame at which the reply was paused. @type {number | null} */
  #pausedAt = null;
  #sentFrames = 0;
  #itemId = "";
  #endFrame = 0;
  #cushionS = FIRST_CUSHION_S;
  underruns = 0;

  /** @param {BaseAudioContext} context @param {AudioNode} output */
  constructor(context, output) {
    this.#context = context;
    this.#output = output;
  }

  get playing() {
    this.#chunks = this.#chunks.filter((chunk) => chunk.start + chunk.length > this.#now);
    return this.#chunks.length > 0;
  }

  get #clock() { return Math.round(this.#context.currentTime * this.#context.sampleRate); }

  get #now() { return this.#pausedAt ?? this.#clock; }

  /** Queues PCM16, and returns the milliseconds until it plays. @param {string} itemId @param {Int16Array} samples */
  add(itemId, samples, itsRate = this.#context.sampleRate) {
    const rate = this.#context.sampleRate;
    const length = Math.round(samples.length * rate / itsRate);
    if (itemId !== this.#itemId) [this.#itemId, this.#sentFrames] = [itemId, 0];
    if (this.#endFrame < this.#now + 256) {
      if (this.#sentFrames) {
        this.underruns++;
        this.#cushionS = Math.min(LARGEST_CUSHION_S, this.#cushionS + 0.1);
      }
      this.#endFrame = this.#now + Math.round(this.#cushionS * rate);
    }
    const buffer = this.#context.createBuffer(1, samples.length, itsRate);
    buffer.copyToChannel(Float32Array.from(samples, (sample) => sample / 32768), 0);
    const start = this.#endFrame; // Whole frames, so that chunks meet exactly.
    const source = this.#pausedAt === null ? this.#play(buffer, start) : null;
    this.#chunks.push({ itemId, source, buffer, start, length, offset: this.#sentFrames });
    this.#endFrame += length;
    this.#sentFrames += length;
    return 1000 * (start - this.#now) / rate;
  }

  /** A paused reply goes on later from the same sample. @param {boolean} paused */
  setPaused(paused) {
    if (paused && this.#pausedAt === null) {
      this.#pausedAt = this.#clock;
      for (const { source } of this.#chunks) source?.stop();
    } else if (!paused && this.#pausedAt !== null) {
      const from = this.#clock + Math.round(FIRST_CUSHION_S * this.#context.sampleRate);
      const delay = from - this.#pausedAt;
      for (const chunk of this.playing ? this.#chunks : []) {
        chunk.start += delay;
        chunk.source = this.#play(chunk.buffer, Math.max(from, chunk.start), Math.max(0, from - chunk.start));
      }
      [this.#endFrame, this.#pausedAt] = [this.#endFrame + delay, null];
    }
  }

  /** The milliseconds played of each reply that has not finished playing, by item id. */
  positions() {
    const played = new Map();
    for (const { itemId, start, offset } of this.playing ? this.#chunks : []) {
      const frames = offset + Math.max(0, this.#now - start);
      if (!played.has(itemId)) played.set(itemId, Math.floor(1000 * frames / this.#context.sampleRate));
    }
    return played;
  }

  /** Stops at once, and returns `positions()`. */
  flush() {
    const played = this.positions();
    for (const { source } of this.#chunks.splice(0)) source?.stop();
    this.#endFrame = this.#sentFrames = 0;
    return played;
  }

  /** @param {AudioBuffer} buffer @param {number} start @param {number} skipped Both are in frames. */
  #play(buffer, start, skipped = 0) {
    const source = new AudioBufferSourceNode(this.#context, { buffer });
    source.connect(this.#output);
    source.start(start / this.#context.sampleRate, skipped / this.#context.sampleRate);
    return source;
  }
}
