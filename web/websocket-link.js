// A call over WebSocket: the page sends PCM and JPEGs, and plays the reply itself.
import { CallError } from "./errors.js";
import { Player } from "./player.js";

const FRAMES_PER_SECOND = 5;
const FRAME_PIXELS = 640 * 480;
// On a slow network frames are skipped, so that the sound is not held up.
const CONGESTED_BYTES = 256 * 1024;
const MAX_UNSENT_BYTES = 8 * 1024 * 1024;
// As long as the gateway keeps the slot.
const RESUME_FOR_MS = 30000;
const MAX_HELD_EVENTS = 100;
// A socket can die without closing. A quiet gateway is asked for a sign of life, and then given up.
const HEARTBEAT_AFTER_S = 2;
const DEAD_AFTER_S = 8;

function toBase64(samples) {
  const bytes = new Uint8Array(samples.buffer);
  let text = "";
  for (let at = 0; at < bytes.length; at += 8192) text += String.fromCharCode(...bytes.subarray(at, at + 8192));
  return btoa(text);
}

const fromBase64 = (text) => new Int16Array(Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0)).buffer);

export class WebSocketLink {
  #call; #socket; #player;
  #canvas = document.createElement("canvas");
  #sentSamples = 0;
  #live = false;
  #closed = false;
  #resume = null;
  #lastSeq = 0;
  #attempts = 0;
  #giveUpAt = 0;
  #quietSamples = 0;
  #held = [];
  #stopped = new Set();
  #lastItemId = null;
  playbackMs = null;

  /** `call` gives `url`, `key`, `context`, `output`, `video`, `onEvent`, `onLost` and `onReconnecting`. */
  constructor(call) {
    this.#call = call;
    this.#player = new Player(call.context, call.output);
  }

  get playing() { return this.#player.playing; }

  get audioSettings() {
    const format = { type: "audio/pcm", rate: this.#call.context.sampleRate };
    return { input: { format }, output: { format } };
  }

  async open() {
    const url = new URL("v1/realtime", this.#call.url);
    url.protocol = url.protocol.replace("http", "ws");
    url.search = this.#resume ? `resume_call=${this.#resume.session_id}` : "resumable=1";
    if (this.#call.model) url.searchParams.set("model", this.#call.model);
    const protocols = ["realtime", ...(this.#call.key ? [`openai-insecure-api-key.${this.#call.key}`] : [])];
    this.#quietSamples = 0;
    const socket = this.#socket = new WebSocket(url, protocols);
    socket.onmessage = ({ data }) => this.#receive(JSON.parse(data));
    socket.onclose = () => this.#dropped();
    socket.onopen = () => {
      if (this.#resume) this.#write({ type: "session.resume", ...this.#resume, last_received_server_event_seq: this.#lastSeq });
    };
  }

  /** While reconnecting, events wait for the resume. */
  send(event) {
    if (!this.#attempts) this.#write(event);
    else if (this.#held.length < MAX_HELD_EVENTS) this.#held.push(event);
  }

  /** Called with each chunk of the microphone. */
  capture(samples) {
    const rate = this.#call.context.sampleRate;
    this.#quietSamples += samples.length;
    const awaited = this.#live || (this.#attempts && this.#socket);
    if (awaited && this.#quietSamples > DEAD_AFTER_S * rate) this.#dropped();
    if (!this.#live) return;
    if (this.#socket.bufferedAmount > MAX_UNSENT_BYTES) {
      return this.#call.onLost(new CallError("connection_lost", "The connection is too slow for a call."));
    }
    const crosses = (period) => Math.ceil(this.#sentSamples / period) < Math.ceil((this.#sentSamples + samples.length) / period);
    if (crosses(rate / FRAMES_PER_SECOND)) this.#sendFrame();
    if (crosses(rate)) this.#report();
    if (crosses(rate) && this.#quietSamples > HEARTBEAT_AFTER_S * rate) this.send({ type: "session.heartbeat" });
    this.send({ type: "input_audio_buffer.append", audio: toBase64(samples) });
    this.#sentSamples += samples.length;
  }

  /** Silences the reply, and tells the gateway how much of it was heard. */
  flush() {
    this.#stopped = new Set([this.#lastItemId]);
    for (const [item_id, audio_end_ms] of this.#player.flush()) {
      this.send({ type: "conversation.item.truncate", item_id, content_index: 0, audio_end_ms });
    }
  }

  setVideoTrack() {} // Frames are read from the call's video element.

  close() {
    this.#closed = true;
    this.#player.flush();
    this.#write({ type: "session.close" }); // Otherwise the gateway would hold the slot for a resume.
    this.#socket?.close(1000);
  }

  #write(event) {
    if (this.#socket?.readyState === WebSocket.OPEN) this.#socket.send(JSON.stringify(event));
  }

  #report() {
    for (const [item_id, played_ms] of this.#player.positions()) this.send({ type: "playback.ack", item_id, played_ms });
    if (this.#lastSeq) this.send({ type: "session.event_ack", server_event_seq: this.#lastSeq });
  }

  #sendFrame() {
    const { video } = this.#call;
    if (!video.srcObject || !video.videoWidth || this.#socket.bufferedAmount > CONGESTED_BYTES) return;
    const scale = Math.min(1, Math.sqrt(FRAME_PIXELS / (video.videoWidth * video.videoHeight)));
    this.#canvas.width = Math.round(video.videoWidth * scale);
    this.#canvas.height = Math.round(video.videoHeight * scale);
    this.#canvas.getContext("2d").drawImage(video, 0, 0, this.#canvas.width, this.#canvas.height);
    // toBlob would wait for idle time, of which a hidden tab gets almost none.
    this.send({ type: "input_video_frame.append", image: this.#canvas.toDataURL("image/jpeg", 0.7) });
  }

  #receive(event) {
    this.#quietSamples = 0;
    if (this.#attempts && event.error?.code === "store_unavailable") return; // The next try may reach the call's owner.
    this.#lastSeq = event.server_event_seq ?? this.#lastSeq;
    if (event.resume_token) this.#resume = { session_id: event.session.id, resume_token: event.resume_token };
    if (event.type === "session.updated" || event.type === "session.resumed") {
      [this.#live, this.#attempts] = [true, 0];
      for (const held of this.#held.splice(0)) this.#write(held);
    }
    if (event.type === "session.resync_required" || (event.type === "error" && this.#attempts)) this.#resume = null;
    if (event.type === "response.output_item.added") this.#lastItemId = event.item.id;
    if (event.type === "response.output_audio.delta" && !this.#stopped.has(event.item_id)) {
      this.playbackMs = this.#player.add(event.item_id, fromBase64(event.delta));
    }
    this.#call.onEvent(event);
  }

  #dropped() {
    if (this.#closed) return;
    this.#live = false;
    Object.assign(this.#socket, { onopen: null, onmessage: null, onclose: null }).close();
    this.#socket = null;
    if (!this.#attempts) this.#giveUpAt = performance.now() + RESUME_FOR_MS;
    if (!this.#resume || performance.now() > this.#giveUpAt) {
      return this.#call.onLost(new CallError("connection_lost", "The connection to the gateway was lost."));
    }
    this.#call.onReconnecting();
    setTimeout(() => this.#closed || this.open(), Math.min(2000, 200 * 2 ** this.#attempts++));
  }
}
