// One call's audio graph: the microphone in, the reply out, and a meter on each.
import { unreachable } from "./errors.js";

const MODEL_RATE = 16000;
const SOFT_GAIN = 0.25;

/** @param {Int16Array | Float32Array} samples @param {number} full */
function loudness(samples, full) {
  let peak = 0;
  for (const sample of samples) peak = Math.max(peak, Math.abs(sample));
  return Math.max(0, 1 + Math.log10(peak / full) / 2.5);
}

export class AudioGraph {
  context = new AudioContext();
  output = new GainNode(this.context);
  meter = new AnalyserNode(this.context);
  #input = new GainNode(this.context);
  // Models hear 16 kHz, so sending more would only cost bandwidth.
  #step = Math.max(1, Math.floor(this.context.sampleRate / MODEL_RATE));
  captureRate = Math.round(this.context.sampleRate / this.#step);
  /** @type {MediaStreamAudioSourceNode | null} */
  #source = null;

  /** @param {(samples: Int16Array<ArrayBuffer>) => void} onChunk */
  async start(onChunk) {
    const { context } = this;
    await context.audioWorklet.addModule(new URL("capture-worklet.js", import.meta.url)).catch(() => { throw unreachable(); });
    const processorOptions = { step: this.#step };
    const capture = new AudioWorkletNode(context, "capture", { channelCount: 1, channelCountMode: "explicit", processorOptions });
    capture.port.onmessage = ({ data }) => onChunk(data);
    this.#input.connect(capture).connect(context.destination);
    this.output.connect(context.destination);
    this.output.connect(this.meter);
    context.resume();
  }

  /** @param {MediaStreamTrack | null} track */
  listenTo(track) {
    if (track === (this.#source?.mediaStream.getTracks()[0] ?? null)) return;
    this.#source?.disconnect();
    this.#source = track && this.context.createMediaStreamSource(new MediaStream([track]));
    this.#source?.connect(this.#input);
  }

  /** @param {boolean} soft */
  setSoft(soft) { this.output.gain.setTargetAtTime(soft ? SOFT_GAIN : 1, this.context.currentTime, 0.02); }

  /** @param {Int16Array} captured */
  levels(captured) {
    const played = new Float32Array(this.meter.fftSize);
    this.meter.getFloatTimeDomainData(played);
    return { you: loudness(captured, 32768), model: loudness(played, 1) };
  }
}
