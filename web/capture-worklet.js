// Posts the microphone as PCM16, at the device's rate divided by `step`. The audio thread keeps running in a
// hidden tab, so these messages are also the page's clock.
const CHUNKS_PER_SECOND = 25;
const TAPS_PER_STEP = 24;

/** A windowed sinc that removes what the lower rate cannot hold. @param {number} step */
function lowPass(step) {
  const length = step === 1 ? 1 : TAPS_PER_STEP * step + 1;
  const taps = Float32Array.from({ length }, (_, tap) => {
    const phase = Math.PI * 0.92 * (tap - (length - 1) / 2) / step;
    return (phase ? Math.sin(phase) / phase : 1) * Math.sin(Math.PI * (tap + 1) / (length + 1)) ** 2;
  });
  const gain = taps.reduce((sum, tap) => sum + tap);
  return taps.map((tap) => tap / gain);
}

registerProcessor("capture", class extends AudioWorkletProcessor {
  seen = 0;
  filled = 0;

  /** @param {{ processorOptions: { step: number } }} options */
  constructor({ processorOptions: { step } }) {
    super();
    this.step = step;
    this.taps = lowPass(step);
    this.recent = new Float32Array(this.taps.length);
    this.chunk = new Int16Array(Math.round(sampleRate / step / CHUNKS_PER_SECOND));
  }

  /** @param {Float32Array[][]} inputs */
  process([[samples = new Float32Array(128)]]) {
    const { taps, recent, chunk } = this;
    for (const sample of samples) {
      recent[this.seen++ % recent.length] = sample;
      if (this.seen % this.step) continue;
      let sum = 0;
      for (let tap = 0; tap < taps.length; tap++) sum += taps[tap] * recent[(this.seen + tap) % recent.length];
      chunk[this.filled++] = Math.max(-1, Math.min(1, sum)) * 32767;
      if (this.filled === chunk.length) {
        this.port.postMessage(chunk);
        this.filled = 0;
      }
    }
    return true;
  }
});
