// A call over WebRTC: the browser encodes, sends and plays by itself, and the gateway paces the reply.
import { hangUp } from "./access.js";
import { CallError, request } from "./errors.js";
import { UnacknowledgedEvents } from "./unacknowledged.js";

const CONNECT_TIMEOUT_MS = 8000;
const FIRST_CANDIDATE_MS = 1000;
// By then the gateway has ended the call.
const DEAD_AFTER_S = 14;
const MOVE_TRIES = 5;
const BITS_PER_PIXEL = 0.25;
const UNREACHABLE = "WebRTC could not connect: a firewall may block UDP, or this browser may refuse the gateway's address.";

export class WebRtcLink {
  #call;
  /** @type {RTCPeerConnection | null} */
  #peer = null;
  /** @type {RTCDataChannel | null} */
  #channel = null;
  /** The microphone's and the camera's. @type {(MediaStreamTrack | null)[]} */
  #tracks = [];
  // The offer is made before the session says what the model uses.
  #camera = { frames_per_s: 5, base_pixels: 640 * 480 };
  #speaker = new Audio();
  #timer = 0;
  #quietS = 0;
  #connected = false;
  #closed = false;
  /** @type {RTCIceServer[] | null} */
  #iceServers = null;
  /** What lets a new connection go on with the call, once its gateway has handed it to another. @type {Record<string, string>} */
  #resume = {};
  #events = new UnacknowledgedEvents((event) => {
    if (this.#channel?.readyState === "open") this.#channel.send(JSON.stringify(event));
  });
  playing = false;
  delayMs = 0;

  /** @param {import("./websocket-link.js").LinkSettings} call */
  constructor(call) { this.#call = call; }

  /** @param {any} created @returns {{ input?: object, output?: object, gateway?: object }} */
  settingsFor(created) {
    this.#camera = created.capabilities.camera;
    this.setTracks(...this.#tracks);
    return {};
  }

  async open() {
    const { url, key, model } = this.#call;
    // They are asked for only once, because the secret may have expired by the time that the call moves.
    this.#iceServers ??= (await (await request(new URL("v1/realtime/ice_servers", url), key, { method: "POST" })).json()).ice_servers;
    if (this.#closed) return;
    const peer = this.#peer = new RTCPeerConnection({ iceServers: this.#iceServers ?? [], bundlePolicy: "max-bundle" });
    peer.addTransceiver("audio");
    peer.addTransceiver("video", { direction: "sendonly", sendEncodings: [this.#encoding()] });
    this.setTracks(...this.#tracks);
    this.#channel = peer.createDataChannel("oai-events");
    this.#channel.onmessage = ({ data }) => this.#receive(JSON.parse(data));
    this.#channel.onopen = () => this.#events.sendAgain();
    this.#channel.onclose = () => this.#lost();
    peer.ontrack = ({ track }) => this.#play(new MediaStream([track]));
    peer.onconnectionstatechange = () => {
      if (peer.connectionState === "connected") this.#connected = true;
      if (peer.connectionState === "failed") this.#lost();
    };

    const calls = new URL("v1/realtime/calls", url);
    /** @type {PromiseWithResolvers<string>} */
    const created = Promise.withResolvers();
    peer.onicecandidate = ({ candidate }) => candidate?.candidate && created.promise.then((id) => {
      const body = `a=mid:${candidate.sdpMid}\r\na=${candidate.candidate}\r\n`;
      const headers = { "Content-Type": "application/trickle-ice-sdpfrag" };
      // The gateway also learns our address from our checks, so a candidate that is refused does no harm.
      return request(new URL(`calls/${id}`, calls), key, { method: "PATCH", headers, body }).catch(() => {});
    });
    const gathering = new Promise((resolve) => {
      peer.addEventListener("icecandidate", resolve);
      setTimeout(resolve, FIRST_CANDIDATE_MS);
    });
    await peer.setLocalDescription();
    await gathering; // A gateway on loopback can meet Firefox only at an address that the offer names.
    if (this.#closed) return;
    calls.search = String(new URLSearchParams({ resumable: "1", ...(model && { model }), ...this.#resume }));
    const response = await request(calls, key, { method: "POST", headers: { "Content-Type": "application/sdp" }, body: peer.localDescription?.sdp });
    const id = response.headers.get("Location")?.split("/").at(-1) ?? "";
    if (this.#closed) return hangUp(url, key, id);
    this.#call.onCallId(id);
    created.resolve(id);
    this.#timer = setTimeout(() => this.#connected || this.#lost(), CONNECT_TIMEOUT_MS);
    const sdp = await response.text();
    if (!this.#closed) await peer.setRemoteDescription({ type: "answer", sdp });
  }

  /** @param {object} event */
  send(event) { this.#events.send(event); }

  /** @param {Int16Array} _samples @param {number} elapsedS */
  capture(_samples, elapsedS) {
    this.#quietS += elapsedS;
    if (this.#connected && this.#quietS > DEAD_AFTER_S) this.#lost();
  }

  flush() {} // The gateway stops sending, and knows what was played.

  /** @param {any} report */
  takePlaybackMs(report) { return report.playback_ms; }

  /** @param {(MediaStreamTrack | null)[]} tracks */
  setTracks(...tracks) {
    this.#tracks = tracks;
    const senders = this.#closed ? [] : this.#peer?.getSenders() ?? [];
    // Only closing the connection makes these fail.
    senders.forEach((sender, place) => sender.replaceTrack(tracks[place]).catch(() => {}));
    const parameters = senders[1]?.getParameters();
    if (parameters?.encodings.length) {
      Object.assign(parameters.encodings[0], this.#encoding());
      senders[1].setParameters(parameters).catch(() => {});
    }
  }

  async resume() { if (this.#speaker.srcObject) await this.#speaker.play(); }

  close() {
    this.#closed = true;
    clearTimeout(this.#timer);
    this.#speaker.srcObject = null;
    this.#peer?.close();
    return false; // The gateway may not hear of it.
  }

  /** The gateway must decode every frame, so it gets only what the model uses, and one more against jitter. */
  #encoding() {
    const { width = 640, height = 480 } = this.#tracks[1]?.getSettings() ?? {};
    const pixels = Math.min(width * height, this.#camera.base_pixels ?? Infinity);
    const maxFramerate = this.#camera.frames_per_s + 1;
    const maxBitrate = Math.round(BITS_PER_PIXEL * pixels * Math.max(6, maxFramerate));
    // Odd sizes take the gateway twice as long to convert.
    const sentWidth = pixels < width * height ? Math.max(32, Math.sqrt(pixels * width / height) & ~31) : width;
    return { maxFramerate, maxBitrate, scaleResolutionDownBy: Math.max(1, width / sentWidth) };
  }

  /** @param {MediaStream} stream */
  #play(stream) {
    const { context, meter } = this.#call.audio;
    this.#speaker.srcObject = stream;
    context.createMediaStreamSource(stream).connect(meter);
    this.resume().catch(() => this.#closed || this.#call.onBlocked());
  }

  /** @param {any} event */
  #receive(event) {
    this.#quietS = 0;
    if (event.type.startsWith("output_audio_buffer.")) this.playing = event.type.endsWith("started");
    this.#events.follow(event);
    const token = event.resume_token ?? event.ticket_token;
    if (token) this.#resume = { resume_call: event.session?.id ?? event.session_id ?? event.ticket_id, resume_token: token };
    // The gateway moves a place in the queue only for a client that acknowledges.
    if (event.ticket_token) this.send({ type: "session.event_ack", server_event_seq: 0 });
    if (event.type === "session.closed" && event.reason === "moved") this.#followMove();
    else this.#call.onEvent(event);
  }

  async #followMove() {
    if (this.#channel) this.#channel.onclose = null;
    this.#peer?.close();
    this.playing = false;
    this.#call.onSilent("moved");
    // A balancer may still send a request to the gateway that is stopping.
    for (let tries = 0; tries < MOVE_TRIES && !this.#closed; tries++) {
      if (await this.open().then(() => true, () => false)) return;
      if (this.#channel) this.#channel.onclose = null;
      this.#peer?.close();
      await new Promise((resolve) => setTimeout(resolve, 200 * 2 ** tries));
    }
    this.#lost();
  }

  #lost() {
    if (this.#closed) return;
    this.#call.onLost(this.#connected
      ? new CallError("connection_lost", "The connection to the gateway was lost. It may have restarted, or your network may be down.")
      : new CallError("webrtc_unreachable", UNREACHABLE));
  }
}
