/**
 * A voice-and-video call to a duplex-gateway. It has no user interface and no dependencies.
 *
 *     const call = new DuplexCall({ url: "https://gateway.example/", video: document.querySelector("video") });
 *     call.addEventListener("caption", ({ detail }) => console.log(detail.role, detail.text));
 *     button.onclick = () => call.start();   // Browsers play sound only after a click.
 *
 * Events, each with a `detail`:
 *   state    "connecting", "waiting", "listening", "hearing", "thinking", "speaking", "reconnecting" or "idle"
 *   caption  { id, role, text, interrupted }: the whole text of one item so far
 *   levels   { you, model }, from 0 to 1
 *   unit     a `gateway.unit` event, with `playback_ms`
 *   video    "camera", "screen" or "off"
 *   notice   { code, message }: the call goes on
 *   ended    { code, message } if something went wrong, otherwise null
 *   event    every event from the gateway, as it came
 */
import { openCamera, openMicrophone, openScreen } from "./devices.js";
import { CallError, request } from "./errors.js";
import { WebRtcLink } from "./webrtc-link.js";
import { WebSocketLink } from "./websocket-link.js";

const LONGEST_CAPTION = 2000;
const CLOSINGS = {
  idle_timeout: "The call ended because nothing was sent for a long time.",
  max_duration: "The call reached the gateway's time limit.",
  server_shutdown: "The gateway was shut down.",
};

const loudness = (peak) => Math.max(0, 1 + Math.log10(peak) / 2.5);

export class DuplexCall extends EventTarget {
  #options; #link; #context; #meter; #microphone; #cameraId;
  // Stands for the call under way, so that the leftovers of an earlier one can tell that it is over.
  #run = null;
  #videoRequests = 0;
  #besideScreen = "off";
  #caption = { id: null, text: "" };
  #hearing = false;
  #thinking = false;
  #lastError = null;
  state = "idle";
  /** The gateway's session object, once the call is open. */
  session = null;

  /** `key` is an API key or a client secret. `transport` is "websocket" or "webrtc". */
  constructor({ url = new URL(".", import.meta.url), transport = "websocket", video = document.createElement("video"),
                key = "", model = "", instructions = "", unitReports = "none" } = {}) {
    super();
    this.#options = { url, transport, video, key, model, instructions, unitReports };
    Object.assign(video, { muted: true, playsInline: true });
  }

  get echoCancelled() { return Boolean(this.#microphone?.getSettings().echoCancellation); }

  /** Never throws: a failure arrives as an `ended` event. During a call it does nothing. */
  async start() {
    if (this.#run) return;
    const run = this.#run = {};
    this.session = this.#link = this.#lastError = null;
    this.#hearing = this.#thinking = false;
    this.#setState("connecting");
    try {
      this.#context = new AudioContext();
      const microphone = await openMicrophone();
      if (run !== this.#run) return microphone.stop();
      this.#microphone = microphone;
      await this.setVideo("camera");
      if (run === this.#run) await this.#connect(run);
    } catch (error) {
      if (run !== this.#run) return;
      this.#end(error instanceof CallError ? error : new CallError("failed", `The call could not start: ${error.message}`));
    }
  }

  hangUp() { this.#end(null); }

  /** Sends any client event of the OpenAI Realtime dialect. */
  send(event) { this.#link?.send(event); }

  say(text) {
    if (this.#thinking || this.#link?.playing) this.interrupt();
    this.send({ type: "conversation.item.create", item: { type: "message", role: "user", content: [{ type: "input_text", text }] } });
    this.send({ type: "response.create" });
  }

  /** Ends the user's turn, for a gateway without voice detection. */
  finishTurn() {
    this.send({ type: "input_audio_buffer.commit" });
    this.send({ type: "response.create" });
  }

  interrupt() {
    this.#link?.flush();
    this.send({ type: "output_audio_buffer.clear" });
  }

  setMuted(muted) { this.#microphone.enabled = !muted; }

  setInstructions(instructions) {
    this.#options.instructions = instructions;
    if (this.session) this.send({ type: "session.update", session: { type: "realtime", instructions } });
  }

  /** `source` is "camera", "next-camera", "screen", "off", or "unshare" for what came before the screen. */
  async setVideo(source) {
    const { video } = this.#options;
    const run = this.#run;
    if (!run) return;
    if (source === "unshare") source = this.#besideScreen;
    let track = source === "screen" ? await openScreen().catch(() => null) : null;
    if (source === "screen" && !track) return; // The user changed their mind.
    if (run !== this.#run) return track?.stop();
    if (source !== "screen") this.#besideScreen = source.replace("next-", "");
    const asked = ++this.#videoRequests;
    video.srcObject?.getTracks().forEach((old) => old.stop()); // Phones open one camera at a time.
    if (source.endsWith("camera")) {
      track = await openCamera(this.#cameraId, { next: source === "next-camera" }).catch(() => null);
      if (asked !== this.#videoRequests || run !== this.#run) return track?.stop();
      this.#cameraId = track?.getSettings().deviceId;
      if (!track) this.#emit("notice", { code: "no_camera", message: "No camera is available. The call goes on with sound only." });
    }
    if (track) track.onended = () => this.setVideo(source === "screen" ? "unshare" : "off");
    video.srcObject = track && new MediaStream([track]);
    if (track) video.play().catch(() => {}); // Only a newer source can interrupt a muted video.
    await this.#link?.setVideoTrack(track);
    if (run === this.#run) this.#emit("video", track ? source.replace("next-", "") : "off");
  }

  /** After an `autoplay_blocked` notice, call this from a click. */
  async resumeSound() { await Promise.all([this.#context.resume(), this.#link?.resume?.()]); }

  async #connect(run) {
    const { url, transport, video, model } = this.#options;
    const context = this.#context;
    const key = await this.#clientSecret();
    await context.audioWorklet.addModule(new URL("capture-worklet.js", import.meta.url));
    if (run !== this.#run) return;
    const capture = new AudioWorkletNode(context, "capture", { channelCount: 1, channelCountMode: "explicit" });
    context.createMediaStreamSource(new MediaStream([this.#microphone])).connect(capture).connect(context.destination);
    const output = new GainNode(context);
    this.#meter = new AnalyserNode(context);
    output.connect(context.destination);
    output.connect(this.#meter);
    const onBlocked = () => this.#emit("notice", { code: "autoplay_blocked", message: "The browser has blocked the sound." });
    this.#link = new (transport === "webrtc" ? WebRtcLink : WebSocketLink)({
      url, key, model, video, context, output, onBlocked,
      meter: this.#meter,
      microphone: this.#microphone,
      onEvent: (event) => run === this.#run && this.#receive(event),
      onLost: (error) => this.#end(this.session ? error : this.#lastError ?? error),
      onReconnecting: () => this.#setState("reconnecting"),
    });
    capture.port.onmessage = ({ data }) => run === this.#run && this.#tick(data);
    context.resume();
    setTimeout(() => context.state === "suspended" && onBlocked(), 500);
    await this.#link.open();
  }

  /** A browser cannot see why a WebSocket was refused, so the key is tried over HTTP first. */
  async #clientSecret() {
    const { url, key } = this.#options;
    if (key.startsWith("ek_")) {
      await request(new URL("v1/realtime/ice_servers", url), key, { method: "POST" });
      return key;
    }
    const response = await request(new URL("v1/realtime/client_secrets", url), key, { method: "POST" });
    return key && (await response.json()).value;
  }

  #tick(samples) {
    this.#link.capture(samples);
    if (!this.#run) return;
    const played = new Float32Array(this.#meter.fftSize);
    this.#meter.getFloatTimeDomainData(played);
    const peak = (values) => values.reduce((most, value) => Math.max(most, Math.abs(value)), 0);
    this.#emit("levels", { you: loudness(peak(samples) / 32768), model: loudness(peak(played)) });
    if (this.session && this.state !== "reconnecting") this.#showActivity();
  }

  #showActivity() {
    this.#setState(this.#link.playing ? "speaking" : this.#hearing ? "hearing" : this.#thinking ? "thinking" : "listening");
  }

  #receive(event) {
    this.#emit("event", event);
    switch (event.type) {
      case "session.created": {
        const { instructions, unitReports } = this.#options;
        const session = { type: "realtime", audio: this.#link.audioSettings, gateway: { unit_reports: unitReports } };
        return this.send({ type: "session.update", session: { ...session, ...(instructions && { instructions }) } });
      }
      case "session.updated":
      case "session.resumed":
        this.session = event.session;
        return this.#showActivity();
      case "session.queued":
      case "session.queue_update": {
        const wait = event.estimated_wait_s ? `, about ${Math.ceil(event.estimated_wait_s)} s to go` : "";
        this.#setState("waiting");
        return this.#emit("notice", { code: "queued", message: `Every slot is taken. You are number ${event.position} in line${wait}.` });
      }
      case "session.closed":
        return this.#end(new CallError(event.reason, CLOSINGS[event.reason] ?? this.#lastError?.message ?? "The gateway ended the call."));
      case "error":
        this.#lastError = new CallError(event.error.code, event.error.message);
        return this.#emit("notice", this.#lastError);
      case "gateway.warning":
        return this.#emit("notice", event);
      case "gateway.unit":
        this.#emit("unit", { ...event, playback_ms: this.#link.playbackMs });
        this.#link.playbackMs = null;
        return;
      default:
        this.#follow(event);
    }
  }

  #follow(event) {
    const caption = (id, role, text, interrupted = false) => this.#emit("caption", { id, role, text, interrupted });
    const textOf = (item) => item.content.map((part) => part.text ?? part.transcript ?? "").join("");
    const retrieve = (item_id) => this.send({ type: "conversation.item.retrieve", item_id });
    switch (event.type) {
      case "input_audio_buffer.speech_started":
        this.#hearing = true;
        if (this.session?.audio.input.turn_detection?.interrupt_response) this.#link.flush();
        break;
      case "input_audio_buffer.speech_stopped":
        this.#hearing = false;
        break;
      case "conversation.item.added":
        return caption(event.item.id, event.item.role, textOf(event.item));
      case "conversation.item.input_audio_transcription.completed":
        return caption(event.item_id, "user", event.transcript);
      case "response.output_audio_transcript.delta":
      case "response.output_text.delta": {
        const earlier = this.#caption.id === event.item_id ? this.#caption.text : "";
        this.#caption = { id: event.item_id, text: (earlier + event.delta).slice(-LONGEST_CAPTION) };
        return caption(event.item_id, "assistant", this.#caption.text);
      }
      case "response.created":
        this.#thinking = true;
        break;
      case "response.done":
        this.#thinking = false;
        if (event.response.status === "cancelled") this.#link.flush();
        break;
      // The caption of an interrupted reply is cut to what was heard, as the model's history is.
      case "conversation.item.truncated":
        return retrieve(event.item_id);
      case "output_audio_buffer.cleared":
        return retrieve(`item_${event.response_id}`);
      case "conversation.item.retrieved":
        return caption(event.item.id, event.item.role, textOf(event.item).slice(-LONGEST_CAPTION), true);
    }
  }

  #end(error) {
    if (!this.#run) return;
    this.#run = null;
    this.#link?.close();
    this.#microphone?.stop();
    this.#options.video.srcObject?.getTracks().forEach((track) => track.stop());
    this.#options.video.srcObject = null;
    this.#context?.close();
    this.#setState("idle");
    this.#emit("ended", error);
  }

  #setState(state) {
    if (state !== this.state) this.#emit("state", this.state = state);
  }

  #emit(type, detail) { this.dispatchEvent(new CustomEvent(type, { detail })); }
}
