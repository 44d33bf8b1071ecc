// A call over WebSocket: the page sends PCM and JPEGs, and plays the reply itself.
import { CallError } from "./errors.js";
import { Player } from "./player.js";
import { UnacknowledgedEvents } from "./unacknowledged.js";

/**
 * @typedef {object} LinkSettings
 * @property {string | URL} url
 * @property {string} key
 * @property {string} model
 * @property {HTMLVideoElement} video
 * @property {import("./audio.js").AudioGraph} audio
 * @property {(id: string) => void} onCallId
 * @property {(event: any) => void} onEvent
 * @property {(error: CallError) => void} onLost
 * @property {(cause?: "moved") => void} onSilent
 * @property {() => void} onBlocked
 */

// What has been sent stands between the page and an interrupt.
const MAX_AHEAD_MS = 800;
const LARGEST_FRAME_PIXELS = 1280 * 720;
// On a slow network frames are skipped, so that the audio is not held up.
const CONGESTED_BYTES = 32 * 1024;
const MAX_UNSENT_BYTES = 8 * 1024 * 1024;
// As long as the gateway keeps the slot.
const RESUME_FOR_MS = 30000;
const DEAD_AFTER_S = 6;
const RESTARTING = 1012;
const GOODBYE_MS = 1500;
const LOST = "The connection to the gateway was lost. Check that it is running, and your network.";
const FORGOTTEN = "The call was lost: the gateway has restarted, or gave it up while the connection was down.";

/** @param {Int16Array<ArrayBuffer>} samples */
function toBase64(samples) {
  const bytes = new Uint8Array(samples.buffer);
  let text = "";
  for (let at = 0; at < bytes.length; at += 8192) text += String.fromCharCode(...bytes.subarray(at, at + 8192));
  return btoa(text);
}

/** @param {string} text */
const fromBase64 = (text) => new Int16Array(Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0)).buffer);

export class WebSocketLink {
  #call; #player;
  /** @type {WebSocket | null} */
  #socket = null;
  #canvas = document.createElement("canvas");
  /** What the model uses of a camera. The session says so before any frame is sent. @type {any} */
  #camera;
  // While the gateway's units begin on our seconds, we know which frames become cells, and send those smaller.
  #inStep = true;
  #sentSamples = 0;
  #quietS = 0;
  #live = false;
  #isConfigured = false;
  #closed = false;
  #isForgotten = false;
  /** @type {{ session_id: string, resume_token: string } | null} */
  #resume = null;
  #lastSeq = 0;
  #attempts = 0;
  #giveUpAt = 0;
  #lastItemId = "";
  // A backend may have the model speak before our own format has taken effect.
  #replyRate = 24000;
  #stoppedItemId = "";
  #events = new UnacknowledgedEvents((event) => {
    if (this.#socket?.readyState === WebSocket.OPEN) this.#socket.send(JSON.stringify(event));
  });
  /** @type {number | null} */
  #playbackMs = null;
  /** How long the newest speech waits to be played. */
  delayMs = 0;

  /** @param {LinkSettings} call */
  constructor(call) {
    this.#call = call;
    this.#player = new Player(call.audio.context, call.audio.output);
  }

  get playing() { return this.#player.playing; }

  /** @param {any} created @returns {{ input?: object, output?: object, gateway?: object }} */
  settingsFor(created) {
    const { context, captureRate } = this.#call.audio;
    this.#camera = created.capabilities.camera;
    const [input, output] = [captureRate, context.sampleRate].map((rate) => ({ format: { type: "audio/pcm", rate } }));
    return { input, output, gateway: { max_ahead_ms: MAX_AHEAD_MS } };
  }

  async open() {
    const url = new URL("v1/realtime", this.#call.url);
    url.protocol = url.protocol.replace("http", "ws");
    url.search = this.#resume ? `resume_call=${this.#resume.session_id}` : "resumable=1";
    if (this.#call.model) url.searchParams.set("model", this.#call.model);
    const protocols = ["realtime", ...(this.#call.key ? [`openai-insecure-api-key.${this.#call.key}`] : [])];
    this.#quietS = 0;
    const socket = this.#socket = new WebSocket(url, protocols);
    socket.onmessage = ({ data }) => this.#receive(JSON.parse(data));
    socket.onclose = ({ code }) => this.#dropped(code === RESTARTING);
    socket.onopen = () => {
      if (this.#resume) this.send({ type: "session.resume", ...this.#resume, last_received_server_event_seq: this.#lastSeq });
      this.#events.sendAgain();
    };
  }

  /** @param {any} event */
  send(event) {
    if (/^input_audio_buffer\.(commit|clear)$/.test(event.type)) this.#inStep = false;
    this.#events.send(event);
  }

  /** Called with each chunk of the microphone. @param {Int16Array<ArrayBuffer>} samples @param {number} elapsedS */
  capture(samples, elapsedS) {
    const rate = this.#call.audio.captureRate;
    this.#quietS += elapsedS;
    if (this.#socket && this.#quietS > DEAD_AFTER_S) this.#dropped();
    if (!this.#live || !this.#socket) return;
    if (this.#socket.bufferedAmount > MAX_UNSENT_BYTES) {
      return this.#call.onLost(new CallError("connection_lost", "The connection is too slow for a call. Try WebRTC."));
    }
    /** @param {number} period */
    const crosses = (period) => Math.ceil(this.#sentSamples / period) < Math.ceil((this.#sentSamples + samples.length) / period);
    if (crosses(rate / this.#camera.frames_per_s) && this.#socket.bufferedAmount < CONGESTED_BYTES) {
      this.#sendFrame(this.#inStep && !crosses(rate) ? this.#camera.cell_pixels : this.#camera.base_pixels);
    }
    if (crosses(rate)) this.#report();
    this.send({ type: "input_audio_buffer.append", audio: toBase64(samples) });
    this.#sentSamples += samples.length;
  }

  /** Silences the reply, and tells the gateway how much of it was heard. */
  flush() {
    this.#stoppedItemId = this.#lastItemId;
    for (const [item_id, audio_end_ms] of this.#player.flush()) {
      this.send({ type: "conversation.item.truncate", item_id, content_index: 0, audio_end_ms });
    }
  }

  /** How long the newest speech waited to be played, if any has come since the last time. @param {any} _report */
  takePlaybackMs(_report) {
    const ms = this.#playbackMs;
    this.#playbackMs = null;
    return ms;
  }

  /** Sound comes through `capture`, and frames from the video element. @param {unknown[]} _tracks */
  setTracks(..._tracks) {}

  async resume() {}

  /** @returns {Promise<boolean>} Whether the gateway has heard the goodbye. */
  close() {
    this.#closed = true;
    this.#player.flush();
    this.send({ type: "session.close" }); // Otherwise the gateway would hold the slot for a resume.
    return new Promise((resolve) => {
      if (this.#socket?.readyState !== WebSocket.OPEN) resolve(false);
      this.#socket?.addEventListener("close", ({ wasClean }) => resolve(wasClean));
      this.#socket?.close(1000);
      setTimeout(resolve, GOODBYE_MS, false);
    });
  }

  #report() {
    for (const [item_id, played_ms] of this.#player.positions()) this.send({ type: "playback.ack", item_id, played_ms });
    if (this.#lastSeq) this.send({ type: "session.event_ack", server_event_seq: this.#lastSeq });
  }

  /** @param {number | null} pixels */
  #sendFrame(pixels) {
    const { video } = this.#call;
    if (!video.srcObject || !video.videoWidth) return;
    const scale = Math.min(1, Math.sqrt((pixels ?? LARGEST_FRAME_PIXELS) / (video.videoWidth * video.videoHeight)));
    this.#canvas.width = Math.max(1, Math.floor(video.videoWidth * scale));
    this.#canvas.height = Math.max(1, Math.floor(video.videoHeight * scale));
    const pen = /** @type {CanvasRenderingContext2D} */ (this.#canvas.getContext("2d"));
    pen.imageSmoothingQuality = "high";
    pen.drawImage(video, 0, 0, this.#canvas.width, this.#canvas.height);
    // toBlob would wait for idle time, of which a hidden tab gets almost none.
    this.send({ type: "input_video_frame.append", image: this.#canvas.toDataURL("image/jpeg", 0.8) });
  }

  /** @param {any} event */
  #receive(event) {
    this.#quietS = 0;
    if (this.#attempts && event.error?.code === "store_unavailable") return; // The next try may reach the call's owner.
    this.#lastSeq = event.server_event_seq ?? this.#lastSeq;
    if (event.resume_token) {
      this.#resume = { session_id: event.session?.id ?? event.session_id, resume_token: event.resume_token };
      this.#attempts = 0;
    }
    if (event.ticket_token) this.#resume ??= { session_id: event.ticket_id, resume_token: event.ticket_token };
    if (event.ticket_id) this.#report(); // The gateway keeps a place only for a client that acknowledges.
    this.#isConfigured ||= event.type === "session.updated";
    if (event.type === "session.updated" || event.type === "session.resumed") this.#live = this.#isConfigured;
    this.#events.follow(event);
    if (event.type === "session.resync_required" || (event.type === "error" && this.#attempts)) {
      [this.#resume, this.#isForgotten] = [null, true];
      if (this.#attempts) return;
    }
    this.#replyRate = event.session?.audio.output.format.rate ?? this.#replyRate;
    if (event.type === "gateway.ducking") this.#player.setPaused(Boolean(event.paused));
    if (event.type === "response.output_item.added") this.#lastItemId = event.item.id;
    if (event.type === "response.output_audio.delta" && event.item_id !== this.#stoppedItemId) {
      this.#playbackMs = this.delayMs = this.#player.add(event.item_id, fromBase64(event.delta), this.#replyRate);
    }
    // A slot may have come while the connection was down, and then no `session.created` is sent again.
    if (event.type === "session.resumed" && event.session && !this.#isConfigured) this.#call.onEvent({ ...event, type: "session.created" });
    this.#call.onEvent(event);
  }

  #dropped(hasMoved = false) {
    if (this.#closed || !this.#socket) return;
    this.#inStep &&= !this.#live;
    this.#live = false;
    Object.assign(this.#socket, { onopen: null, onmessage: null, onclose: null }).close();
    this.#socket = null;
    if (!this.#attempts) this.#giveUpAt = performance.now() + RESUME_FOR_MS;
    if (!this.#resume || performance.now() > this.#giveUpAt) {
      return this.#call.onLost(new CallError("connection_lost", this.#isForgotten ? FORGOTTEN : LOST));
    }
    this.#call.onSilent(hasMoved ? "moved" : undefined);
    setTimeout(() => this.#closed || this.open(), Math.min(2000, 200 * 2 ** this.#attempts++));
  }
}
