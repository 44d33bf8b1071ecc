// The microphone and the camera. Each class is the one owner of its device's state, and reports each change.
import { CallError } from "./errors.js";

export class Microphone {
  /** @type {MediaStreamTrack | null} */
  track = null;
  #muted = false;
  #requests = 0;
  #onChange;

  /** @param {() => void} onChange */
  constructor(onChange) { this.#onChange = onChange; }

  /** @returns {"on" | "muted" | "off"} */
  get state() { return !this.track ? "off" : this.#muted ? "muted" : "on"; }

  async open() {
    if (!navigator.mediaDevices?.getUserMedia) {
      throw new CallError("insecure_origin", "Browsers give the microphone only to secure pages. " +
        "Open this page at localhost, or start the gateway with --self-signed and use https.");
    }
    const asked = ++this.#requests;
    const audio = { echoCancellation: true, noiseSuppression: true, autoGainControl: true };
    const [track] = (await navigator.mediaDevices.getUserMedia({ audio }).catch((error) => {
      throw error.name === "NotAllowedError"
        ? new CallError("permission_denied", "The microphone is blocked. Allow it in the site's settings, then try again.")
        : new CallError("no_microphone", "No microphone could be opened. Check that one is connected and not in use.");
    })).getAudioTracks();
    if (asked !== this.#requests) return track.stop();
    track.addEventListener("ended", () => track === this.track && this.#use(null));
    this.#use(track);
  }

  /** @param {boolean} muted */
  setMuted(muted) {
    this.#muted = muted;
    this.#use(this.track);
  }

  close() {
    this.#requests++;
    this.#muted = false;
    this.#use(null);
  }

  /** @param {MediaStreamTrack | null} track */
  #use(track) {
    if (track !== this.track) this.track?.stop();
    this.track = track;
    if (track) track.enabled = !this.#muted;
    this.#onChange();
  }
}

export class Camera {
  /** @type {"camera" | "screen" | "off"} */
  state = "off";
  /** @type {MediaStreamTrack | null} */
  track = null;
  /** @type {string | undefined} */
  #deviceId;
  /** What was last asked for. `state` follows once the device has opened. @type {Camera["state"]} */
  wanted = "camera";
  #besideScreen = "off";
  #requests = 0;
  #element; #onChange;

  /** @param {HTMLVideoElement} element @param {(lost: boolean) => void} onChange */
  constructor(element, onChange) {
    this.#element = Object.assign(element, { muted: true, playsInline: true });
    this.#onChange = onChange;
  }

  /** The newest request wins. @param {string} source As for `DuplexCall.setVideo`. @param {boolean} lost */
  async choose(source, lost = false) {
    if (source === "unshare") source = this.#besideScreen;
    if (source === "next-camera" && (this.wanted === "off" || this.#besideScreen === "off")) return;
    const asked = ++this.#requests;
    this.wanted = source === "off" || source === "screen" ? source : "camera";
    if (source !== "screen") {
      this.#besideScreen = source.replace("next-", "");
      this.track?.stop(); // Phones open one camera at a time.
    }
    const track = source === "off" ? null : await this.#open(source).catch(() => null);
    if (asked !== this.#requests) return track?.stop();
    if (source === "screen" && !track && this.track?.readyState === "live") { // The user changed their mind.
      this.wanted = this.state;
      return;
    }
    track?.addEventListener("ended", () => this.choose(source === "screen" ? "unshare" : "off", source !== "screen"));
    if (source.endsWith("camera")) this.#deviceId = track?.getSettings().deviceId;
    this.#use(track, !track ? "off" : source === "screen" ? "screen" : "camera");
    this.wanted = this.state;
    this.#onChange(lost || (!track && source.endsWith("camera")));
  }

  close() {
    this.#requests++;
    this.wanted = "camera";
    this.#use(null, "off");
  }

  /** @param {string} source */
  async #open(source) {
    const devices = navigator.mediaDevices;
    if (source === "screen") {
      return (await devices.getDisplayMedia({ video: { frameRate: { max: 5 }, width: { max: 1280 } } })).getVideoTracks()[0];
    }
    let deviceId = this.#deviceId;
    if (source === "next-camera") {
      const ids = (await devices.enumerateDevices()).filter(({ kind }) => kind === "videoinput").map((each) => each.deviceId);
      deviceId = ids[(ids.indexOf(deviceId ?? "") + 1) % ids.length];
    }
    const video = { width: { ideal: 640 }, height: { ideal: 480 }, ...(deviceId && { deviceId: { exact: deviceId } }) };
    return (await devices.getUserMedia({ video })).getVideoTracks()[0];
  }

  /** @param {MediaStreamTrack | null} track @param {Camera["state"]} state */
  #use(track, state) {
    this.track?.stop();
    [this.track, this.state] = [track, state];
    this.#element.srcObject = track && new MediaStream([track]);
    if (track) this.#element.play().catch(() => {}); // Only a newer source can interrupt a muted video.
  }
}
