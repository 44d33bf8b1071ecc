// What the page has to say. Several things can be true at once, and the one that causes the others is shown.
import { element } from "./panels.js";

/**
 * @typedef {import("./client.js").Notice} Notice
 * @typedef {import("./client.js").DuplexCall} Call
 */

const PASSING_MS = 5000;
/** @type {(call: Call) => boolean} */
const notYetLive = ({ state }) => ["idle", "connecting", "waiting"].includes(state);
/**
 * Causes come before their symptoms. Each has a test of whether it still holds, and "*" stands for any other.
 * @type {Record<string, (call: Call, ageMs: number) => boolean>}
 */
const RANKED = {
  reconnecting: (call) => call.state === "reconnecting",
  worker_lost: (call) => call.state === "recovering",
  autoplay_blocked: () => true,
  microphone_lost: (call) => call.microphone === "off",
  "*": () => true,
  no_worker_ready: notYetLive,
  queued: (call) => call.state === "waiting" || (call.state === "reconnecting" && !call.session),
  worker_back: (_, ageMs) => ageMs < PASSING_MS,
  context_rollover: (_, ageMs) => ageMs < PASSING_MS,
  model_starting: () => true,
  audio_skipped: (_, ageMs) => ageMs < PASSING_MS,
  model_reopening: (_, ageMs) => ageMs < PASSING_MS,
  companion_unavailable: (_, ageMs) => ageMs < PASSING_MS,
  no_camera: (call) => call.video === "off",
  overload: (call) => call.state !== "recovering",
};
/** @type {Record<string, string>} */
const REWORDED = {
  worker_lost: "The model is gone. Please wait: the call goes on when it is back.",
  model_reopening: "The model reads this in the next pause.",
  overload: "The model is slower than the call, so its answers may come late.",
};

export class Notices {
  /** @type {Map<string, Notice & { at: number }>} */
  #standing = new Map();
  #shown = "";
  #actions;

  /** @param {Record<string, [string, () => unknown]>} actions By a notice's code, its button's label and job. */
  constructor(actions) { this.#actions = actions; }

  /** @param {Notice} notice */
  add(notice) { this.#standing.set(rankOf(notice.code), { ...notice, message: notice.message, at: performance.now() }); }

  /** @param {string} code */
  remove(code) { if (this.#standing.get(rankOf(code))?.code === code) this.#standing.delete(rankOf(code)); }

  clear() { this.#standing.clear(); }

  /** @param {Call} call */
  draw(call) {
    for (const [rank, { at }] of this.#standing) if (!RANKED[rank](call, performance.now() - at)) this.#standing.delete(rank);
    const notice = Object.keys(RANKED).map((rank) => this.#standing.get(rank)).find(Boolean);
    const queued = this.#standing.get("queued");
    const text = [notice !== queued && notice, queued].filter(Boolean).map(describe).join(" ");
    const [code, wasShown] = [notice?.code ?? "", this.#shown];
    this.#shown = code + text;
    if (this.#shown === wasShown) return; // A screen reader would say it again.
    const [label, action] = this.#actions[code] ?? ["Dismiss"];
    const onclick = () => {
      this.remove(code);
      this.draw(call);
      action?.();
    };
    element("notice").hidden = !notice;
    element("notice-text").textContent = text;
    Object.assign(element("notice-action"), { textContent: label, onclick });
    element("key-field").hidden = code !== "invalid_api_key";
    if (code === "invalid_api_key") element("key").select();
  }
}

/** @param {string} code */
const rankOf = (code) => (Object.hasOwn(RANKED, code) ? code : "*");

/** @param {any} notice */
function describe({ code, message, position, wait_s: waitS, at }) {
  if (code !== "queued") return Object.hasOwn(REWORDED, code) ? REWORDED[code] : message.replace(/^./, (/** @type {string} */ first) => first.toUpperCase());
  const leftS = Math.ceil(waitS - (performance.now() - at) / 1000);
  return `Every slot is taken. You are number ${position} in the queue${leftS > 0 ? `, about ${leftS} s to go` : ""}.`;
}
