// A call over WebRTC: the browser encodes, sends and plays by itself, and the gateway paces the reply.
import { CallError, request } from "./errors.js";

const CONNECT_TIMEOUT_MS = 10000;

export class WebRtcLink {
  #call; #peer; #channel; #videoSender; #timer; #location;
  #speaker = new Audio();
  #connected = false;
  #closed = false;
  playing = false;
  playbackMs = null;
  audioSettings = {};

  /** `call` also gives `microphone`, `meter` and `onBlocked`. */
  constructor(call) { this.#call = call; }

  async open() {
    const { url, key, model, microphone, video } = this.#call;
    const { ice_servers } = await (await request(new URL("v1/realtime/ice_servers", url), key, { method: "POST" })).json();
    if (this.#closed) return;
    const peer = this.#peer = new RTCPeerConnection({ iceServers: ice_servers, bundlePolicy: "max-bundle" });
    peer.addTransceiver(microphone);
    // The gateway must decode every frame, and uses five a second.
    const sendEncodings = [{ maxFramerate: 10, maxBitrate: 600_000 }];
    this.#videoSender = peer.addTransceiver("video", { direction: "sendonly", sendEncodings }).sender;
    await this.setVideoTrack(video.srcObject?.getVideoTracks()[0] ?? null);
    this.#channel = peer.createDataChannel("oai-events");
    this.#channel.onmessage = ({ data }) => this.#receive(JSON.parse(data));
    peer.ontrack = ({ track }) => this.#play(new MediaStream([track]));
    peer.onconnectionstatechange = () => {
      if (peer.connectionState === "connected") this.#connected = true;
      if (peer.connectionState === "failed") this.#lost();
    };
    this.#channel.onclose = () => this.#lost();
    this.#timer = setTimeout(() => this.#connected || this.#lost(), CONNECT_TIMEOUT_MS);

    const created = Promise.withResolvers();
    peer.onicecandidate = ({ candidate }) => candidate?.candidate && created.promise.then((location) => {
      const body = `a=mid:${candidate.sdpMid}\r\na=${candidate.candidate}\r\n`;
      const headers = { "Content-Type": "application/trickle-ice-sdpfrag" };
      // The gateway also learns our address from our checks, so a candidate that is refused does no harm.
      return request(location, key, { method: "PATCH", headers, body }).catch(() => {});
    });
    await peer.setLocalDescription();
    const calls = new URL("v1/realtime/calls", url);
    if (model) calls.searchParams.set("model", model);
    const offer = { method: "POST", headers: { "Content-Type": "application/sdp" }, body: peer.localDescription.sdp };
    const response = await request(calls, key, offer);
    created.resolve(this.#location = new URL(response.headers.get("Location"), calls));
    if (this.#closed) return this.#giveUpSlot();
    const sdp = await response.text();
    if (!this.#closed) await peer.setRemoteDescription({ type: "answer", sdp });
  }

  send(event) {
    if (this.#channel?.readyState === "open") this.#channel.send(JSON.stringify(event));
  }

  capture() {}

  flush() {} // The gateway stops sending, and knows what was played.

  async setVideoTrack(track) { await this.#videoSender?.replaceTrack(track); }

  async resume() { if (this.#speaker.srcObject) await this.#speaker.play(); }

  close() {
    this.#closed = true;
    clearTimeout(this.#timer);
    this.#speaker.srcObject = null;
    this.#peer?.close();
    if (!this.#connected) this.#giveUpSlot();
  }

  /** Closing a peer that never connected tells the gateway nothing. */
  #giveUpSlot() {
    if (this.#location) request(this.#location, this.#call.key, { method: "DELETE", keepalive: true }).catch(() => {});
  }

  #play(stream) {
    this.#speaker.srcObject = stream;
    this.#call.context.createMediaStreamSource(stream).connect(this.#call.meter);
    this.resume().catch(() => this.#closed || this.#call.onBlocked());
  }

  #receive(event) {
    if (event.type.startsWith("output_audio_buffer.")) this.playing = event.type.endsWith("started");
    if (event.type === "gateway.unit") this.playbackMs = event.playback_ms;
    this.#call.onEvent(event);
  }

  #lost() {
    if (this.#closed) return;
    this.#call.onLost(this.#connected
      ? new CallError("connection_lost", "The connection to the gateway was lost.")
      : new CallError("webrtc_unreachable", "WebRTC could not reach the gateway. A firewall may be blocking UDP."));
  }
}
