// Posts the microphone as PCM16 at the device's own rate. The audio thread keeps running in a hidden tab,
// so these messages are also the page's clock.
const CHUNKS_PER_SECOND = 25;

registerProcessor("capture", class extends AudioWorkletProcessor {
  chunk = new Int16Array(Math.round(sampleRate / CHUNKS_PER_SECOND));
  filled = 0;

  process([[samples = new Float32Array(128)]]) {
    for (const sample of samples) {
      this.chunk[this.filled++] = Math.max(-1, Math.min(1, sample)) * 32767;
      if (this.filled === this.chunk.length) {
        this.port.postMessage(this.chunk);
        this.filled = 0;
      }
    }
    return true;
  }
});
