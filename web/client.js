// A voice-and-video call to a duplex-gateway, with no user interface and no dependencies. See docs/browser.md.
import { hangUp, hangUpAbandoned } from "./access.js";
import { Captions } from "./captions.js";
import { Camera, Microphone } from "./devices.js";
import { CallError, describeQueue, explained } from "./errors.js";
import { AudioGraph } from "./audio.js";
import { readOptions, secretFrom } from "./options.js";
import { ToolCalls } from "./tool-calls.js";
import { TypedMessages } from "./typed.js";
import { WebRtcLink } from "./webrtc-link.js";
import { WebSocketLink } from "./websocket-link.js";

/**
 * @typedef {"idle" | "connecting" | "waiting" | "reconnecting" | "recovering"
 *   | "listening" | "hearing" | "thinking" | "speaking"} State
 * @typedef {{ code: string, message: string, reason?: string, position?: number, wait_s?: number }} Notice
 * @typedef {object} Conditions What is true of the call just now.
 * @property {"down" | "moving"} connection Why it is reconnecting, while it is.
 * @property {{ position: number, hasModel: boolean, turnAt: number | null } | null} queue `turnAt` is an estimate, on the clock of `performance.now`.
 * @property {boolean} modelLost
 * @property {boolean} modelStarting
 * @property {boolean} modelBehind
 * @property {boolean} shuttingDown
 * @typedef {object} Options
 * @property {string | URL} [url] The gateway. By default, where this module came from.
 * @property {"websocket" | "webrtc"} [transport]
 * @property {HTMLVideoElement | null} [video] Shows the camera.
 * @property {string | (() => string | Promise<string>)} [key] A client secret or API key. A function is asked at each start.
 * @property {string} [model]
 * @property {string} [instructions]
 * @property {"none" | "timings" | "thumbnails" | "pictures"} [unitReports]
 * @property {boolean} [mcpEvents] The page shows the calls of the gateway's MCP tools, and asks for approvals.
 * @typedef {object} Details The `detail` of each event.
 * @property {State} state
 * @property {any} session
 * @property {import("./captions.js").Caption} caption
 * @property {import("./tool-calls.js").ToolCall} tool
 * @property {{ you: number, model: number }} levels
 * @property {any} unit
 * @property {"on" | "muted" | "off"} microphone
 * @property {"camera" | "screen" | "off"} video
 * @property {Notice} notice
 * @property {string} unsent
 * @property {Notice | null} ended
 * @property {any} event
 */

// The state machine: for each phase, where each thing that can happen leads. Anything else changes nothing.
/** @type {Record<string, Record<string, string>>} */
const PHASES = {
  idle: { start: "connecting" },
  connecting: { queued: "waiting", open: "live", end: "idle" },
  waiting: { open: "live", silent: "reconnecting", end: "idle" },
  live: { silent: "reconnecting", end: "idle" },
  reconnecting: { queued: "waiting", open: "live", end: "idle" },
};
// A connection can die without closing. A quiet gateway is asked for a sign of life.
const HEARTBEAT_AFTER_S = 1;
const SILENT_AFTER_S = 4;
// A page that was frozen, as by confirm(), has not been listening, so that time is not the gateway's silence.
const LONGEST_TICK_S = 0.25;
const MAX_HELD = 100;
/** @type {Conditions} */
const ALL_WELL = { connection: "down", queue: null, modelLost: false, modelStarting: false, modelBehind: false, shuttingDown: false };
/** What each warning says of the call's conditions. @type {Record<string, Partial<Conditions>>} */
const WARNINGS = {
  worker_lost: { modelLost: true, modelStarting: false },
  model_starting: { modelStarting: true },
  audio_skipped: { modelStarting: false },
  overload: { modelBehind: true },
  overload_over: { modelBehind: false },
  server_draining: { shuttingDown: true },
};
/** @type {Record<string, string>} */
const CLOSINGS = {
  idle_timeout: "The call ended because nothing was sent for a long time.",
  max_duration: "The call reached the gateway's time limit.",
  server_shutdown: "The gateway was shut down. Call again once it is back.",
};

export class DuplexCall extends EventTarget {
  /** @type {State} */
  state = "idle";
  /** The gateway's session object, once the call is open. @type {any} */
  session = null;
  /** The connection in use, which is "websocket" if WebRTC could not connect. @type {"websocket" | "webrtc"} */
  transport;
  conditions = { ...ALL_WELL };
  #phase = "idle";
  #options; #mistake; #microphone; #camera;
  /** The call under way. What an earlier one left behind can tell by this that it is over. @type {AudioGraph | null} */
  #audio = null;
  /** @type {WebSocketLink | WebRtcLink | null} */
  #link = null;
  #captions = new Captions((caption) => this.#emit("caption", caption), (event) => this.send(event));
  #toolCalls = new ToolCalls((tool) => this.#emit("tool", tool));
  #activity = { hearing: false, thinking: false };
  #secret = "";
  #callId = "";
  #quietS = 0;
  #tickedAt = 0;
  /** @type {CallError | null} */
  #lastError = null;
  /** Events that wait for the call to be live. @type {object[]} */
  #held = [];
  #typed = new TypedMessages((text, id) => {
    this.#captions.typed(id, "");
    this.#emit("unsent", text);
  });

  /** @param {Options} [options] */
  constructor(options = {}) {
    super();
    ({ options: this.#options, mistake: this.#mistake } = readOptions(options));
    this.transport = this.#options.transport;
    this.#microphone = new Microphone(() => this.#microphoneChanged());
    this.#camera = new Camera(this.#options.video, (lost) => this.#cameraChanged(lost));
  }

  get echoCancelled() { return Boolean(this.#microphone.track?.getSettings().echoCancellation); }

  get microphone() { return this.#microphone.state; }

  get video() { return this.#camera.state; }

  /** What `video` will be once a slow camera has opened. */
  get wantedVideo() { return this.#camera.wanted; }

  /**
   * `addEventListener`, with the `detail` and its type.
   * @template {keyof Details} Type @param {Type} type @param {(detail: Details[Type]) => void} listener
   */
  on(type, listener) { this.addEventListener(type, (event) => listener(/** @type {CustomEvent} */ (event).detail)); }

  /** Never throws: a failure arrives as an `ended` event. During a call it does nothing. */
  async start() {
    if (this.#phase !== "idle") return;
    const audio = this.#audio = new AudioGraph();
    const { url, key, transport } = this.#options;
    this.session = this.#lastError = null;
    this.#activity = { hearing: false, thinking: false };
    this.conditions = { ...ALL_WELL };
    this.#happened("start");
    const steps = [
      () => { if (this.#mistake) throw this.#mistake; },
      () => this.#microphone.open(),
      () => this.#camera.choose(this.#camera.wanted),
      () => audio.start((samples) => audio === this.#audio && this.#tick(audio, samples)),
      hangUpAbandoned,
      async () => { this.#secret = await secretFrom(url, key); },
      () => this.#connect(audio, transport),
    ];
    try {
      for (const step of steps) if (audio === this.#audio) await step();
    } catch (error) {
      if (audio === this.#audio) this.#end(asCallError(error));
    }
  }

  hangUp() { this.#end(null); }

  /** Sends any client event of the OpenAI Realtime dialect, as soon as the call is live. @param {object} event */
  send(event) {
    if (this.#phase === "live") this.#link?.send(event);
    else if (this.#phase !== "idle" && this.#held.length < MAX_HELD) this.#held.push(event);
  }

  /** A typed message. If it never reaches the gateway, it comes back as an `unsent` event. @param {string} text */
  say(text) {
    const id = this.#phase !== "idle" && this.#typed.add(text);
    if (!id) return this.#emit("unsent", text);
    this.#captions.typed(id, text);
    this.#sendTyped();
  }

  /** Ends the user's turn, for a gateway without voice detection. */
  finishTurn() {
    this.send({ type: "input_audio_buffer.commit" });
    this.send({ type: "response.create" });
  }

  /** Answers a `tool` event whose state is "awaits_approval". @param {string} approvalId @param {boolean} approve */
  approve(approvalId, approve) {
    this.send({ type: "conversation.item.create", item: { type: "mcp_approval_response", approval_request_id: approvalId, approve } });
  }

  interrupt() {
    this.#link?.flush();
    this.send({ type: "output_audio_buffer.clear" });
  }

  /** @param {boolean} muted */
  setMuted(muted) { if (this.#phase !== "idle") this.#microphone.setMuted(muted); }

  /** After a `microphone_lost` notice, opens whichever microphone is there now. */
  async reopenMicrophone() {
    if (this.#phase !== "idle") await this.#microphone.open().catch((error) => this.#emit("notice", error));
  }

  /** @param {string} instructions */
  setInstructions(instructions) {
    this.#options.instructions = instructions;
    this.send({ type: "session.update", session: { type: "realtime", instructions } });
  }

  /** @param {"camera" | "next-camera" | "screen" | "unshare" | "off"} source "unshare" is what came before the screen. */
  async setVideo(source) { if (this.#phase !== "idle") await this.#camera.choose(source); }

  /** After an `autoplay_blocked` notice, call this from a click. */
  async resumeSound() { await Promise.all([this.#audio?.context.resume(), this.#link?.resume()]); }

  /** @param {string} what */
  #happened(what) {
    this.#phase = PHASES[this.#phase][what] ?? this.#phase;
    const { hearing, thinking } = this.#activity;
    const activity = this.conditions.modelLost ? "recovering"
      : this.#link?.playing ? "speaking" : hearing ? "hearing" : thinking ? "thinking" : "listening";
    const state = /** @type {State} */ (this.#phase === "live" ? activity : this.#phase);
    if (state !== this.state) this.#emit("state", this.state = state);
  }

  /** @param {AudioGraph} audio @param {"websocket" | "webrtc"} transport */
  async #connect(audio, transport) {
    const { url, model, video } = this.#options;
    const onBlocked = () => this.#notice("autoplay_blocked", "The browser has blocked the audio. Turn it on to go on.");
    /** @type {import("./websocket-link.js").LinkSettings} */
    const settings = {
      url, model, video, audio, onBlocked,
      key: this.#secret,
      onCallId: (id) => { this.#callId = id; },
      onEvent: (event) => link === this.#link && this.#receive(event),
      onLost: (error) => link === this.#link && this.#lost(audio, error),
      onSilent: (cause) => link === this.#link && this.#silent(cause),
    };
    const link = this.#link = transport === "webrtc" ? new WebRtcLink(settings) : new WebSocketLink(settings);
    this.transport = transport;
    link.setTracks(this.#microphone.track, this.#camera.track);
    setTimeout(() => audio.context.state === "suspended" && onBlocked(), 500);
    await link.open();
  }

  /** @param {AudioGraph} audio @param {CallError} error */
  async #lost(audio, error) {
    if (error.code !== "webrtc_unreachable") return this.#end(this.session ? error : this.#lastError ?? error);
    this.#notice(error.code, `${error.message} The call goes on over WebSocket.`);
    await this.#closeLink();
    if (audio === this.#audio) await this.#connect(audio, "websocket");
  }

  /** @param {"moved"} [cause] */
  #silent(cause) {
    this.conditions.shuttingDown &&= !cause;
    if (this.#phase !== "live" && this.#phase !== "waiting") return;
    this.conditions.connection = cause ? "moving" : "down";
    this.#happened("silent");
    this.#notice("reconnecting", cause ? "The gateway is restarting. The call goes on in a moment." : `The connection to the gateway is down. Reconnecting.${navigator.onLine ? "" : " Check your network."}`);
  }

  /** The microphone's chunks are the clock, since timers stop in a hidden tab. @param {AudioGraph} audio @param {Int16Array<ArrayBuffer>} samples */
  #tick(audio, samples) {
    const [before, now] = [this.#quietS, performance.now() / 1000];
    this.#quietS += Math.min(LONGEST_TICK_S, now - this.#tickedAt);
    this.#tickedAt = now;
    if (this.#quietS >= HEARTBEAT_AFTER_S && Math.floor(before) < Math.floor(this.#quietS)) {
      this.#link?.send({ type: "session.heartbeat" });
    }
    if (this.#quietS > SILENT_AFTER_S) this.#silent();
    this.#link?.capture(samples, this.#quietS - before);
    if (audio !== this.#audio) return;
    this.#emit("levels", audio.levels(samples));
    this.#happened("tick");
  }

  /** @param {any} event */
  #receive(event) {
    this.#quietS = 0;
    this.#emit("event", event);
    this.#captions.follow(event, this.#link?.delayMs ?? 0);
    this.#typed.follow(event);
    this.#toolCalls.follow(event);
    switch (event.type) {
      case "session.created":
        return this.#configure(event.session);
      case "session.resumed":
        return this.#link?.send({ type: "session.heartbeat" });
      case "session.updated":
        this.#emit("session", this.session = event.session);
        return this.#goLive();
      case "session.heartbeat_ack":
        return this.session ? this.#goLive() : this.#phase === "reconnecting" && this.#happened("queued");
      case "session.queued":
      case "session.queue_update": {
        const { position, estimated_wait_s: waitS, slots } = event;
        const queue = this.conditions.queue = { position, hasModel: slots !== 0, turnAt: waitS && performance.now() + 1000 * waitS };
        this.#callId = event.ticket_id;
        this.#happened("queued");
        return this.#emit("notice", { code: "queued", message: describeQueue(queue), position, wait_s: waitS ?? undefined });
      }
      case "session.closed":
        this.#callId = "";
        return this.#end(new CallError(event.reason, CLOSINGS[event.reason] ?? this.#lastError?.message ?? "The gateway ended the call."));
      case "error":
        if (event.error.event_id === "options") return this.#end(new CallError("invalid_option", `The gateway refused the call's options: ${event.error.message}`));
        return this.#emit("notice", this.#lastError = explained(event.error));
      case "gateway.warning":
        if (event.code === "server_moving") return;
        Object.assign(this.conditions, WARNINGS[event.code]);
        this.#happened("news");
        return this.#emit("notice", event);
      case "gateway.worker_back":
        this.conditions.modelLost = false;
        return this.#notice("worker_back", "The model is back. Go on.");
      case "gateway.unit":
        return this.#emit("unit", { ...event, playback_ms: this.#link?.takePlaybackMs(event) });
      default:
        this.#follow(event);
    }
  }

  /** @param {any} event */
  #follow(event) {
    switch (event.type) {
      case "input_audio_buffer.speech_started":
        if (this.session?.audio.input.turn_detection?.interrupt_response) this.#link?.flush();
        return this.#activity.hearing = true;
      case "input_audio_buffer.speech_stopped":
        return this.#activity.hearing = false;
      case "response.created":
        return this.#activity.thinking = true;
      case "response.done":
        if (event.response.status === "cancelled") this.#link?.flush();
        return this.#activity.thinking = false;
      case "gateway.ducking":
        return this.#audio?.setSoft(event.soft);
    }
  }

  /** @param {any} created The session as the gateway has begun it. */
  #configure(created) {
    const { instructions, unitReports, mcpEvents } = this.#options;
    const { input = {}, output = {}, gateway = {} } = this.#link?.settingsFor(created) ?? {};
    // Only the gateway's own default is replaced, and not what a client secret has set.
    const { type, silence_duration_ms: silenceMs, create_response: responds } = created.audio.input.turn_detection ?? {};
    const detection = type === "server_vad" && silenceMs === 500 && responds && { turn_detection: { type: "semantic_vad" } };
    const session = {
      type: "realtime",
      audio: { input: { ...input, ...detection }, output },
      gateway: { ...gateway, unit_reports: unitReports, mcp_events: mcpEvents },
      ...(instructions && { instructions }),
    };
    this.#callId = created.id;
    this.conditions.queue = null;
    this.#link?.send({ type: "session.update", event_id: "options", session });
  }

  #goLive() {
    this.#happened("open");
    for (const event of this.#held.splice(0)) this.send(event);
    this.#sendTyped();
  }

  #sendTyped() {
    for (const event of this.#phase === "live" ? this.#typed.unsent() : []) {
      this.interrupt();
      this.send(event);
      this.send({ type: "response.create" });
    }
  }

  #microphoneChanged() {
    const { track, state } = this.#microphone;
    this.#audio?.listenTo(track);
    this.#link?.setTracks(track, this.#camera.track);
    this.#emit("microphone", state);
    if (!track && this.#link) this.#notice("microphone_lost", "The microphone is gone. Plug one in and reconnect it, or type.");
  }

  /** @param {boolean} lost */
  #cameraChanged(lost) {
    this.#link?.setTracks(this.#microphone.track, this.#camera.track);
    if (lost) this.#notice("no_camera", "No camera is available. The call goes on with audio only.");
    this.#emit("video", this.#camera.state);
  }

  async #closeLink() {
    const [link, id] = [this.#link, this.#callId];
    [this.#link, this.#callId] = [null, ""];
    const [secret, wasHeard] = [this.#secret, link?.close()];
    if (id && !(wasHeard && await wasHeard)) await hangUp(this.#options.url, secret, id);
  }

  /** @param {CallError | null} error */
  #end(error) {
    if (this.#phase === "idle") return;
    if (this.#link?.playing) this.#captions.stop();
    this.#closeLink();
    this.#audio?.context.close();
    [this.#audio, this.#held] = [null, []];
    this.#microphone.close();
    this.#camera.close();
    this.#happened("end");
    this.#typed.handBackAll();
    this.#emit("ended", error);
  }

  /** @param {string} code @param {string} message */
  #notice(code, message) { this.#emit("notice", { code, message }); }

  /** @template {keyof Details} Type @param {Type} type @param {Details[Type]} detail */
  #emit(type, detail) { this.dispatchEvent(new CustomEvent(type, { detail })); }
}

/** @param {any} error */
const asCallError = (error) => (error instanceof CallError ? error : new CallError("failed", `The call could not start: ${error?.message ?? error}`));
