// What the page has to say. It is worked out from the call's present state each time, so it cannot go stale.
import { describeQueue } from "./errors.js";
import { element } from "./panels.js";

/**
 * @typedef {import("./client.js").Notice} Notice
 * @typedef {import("./client.js").DuplexCall} Call
 * @typedef {{ status?: string, loading?: boolean, progress?: string }} Readiness What /readyz last said.
 */

// These notices only repeat what the call's state says.
const IN_STATE = ["reconnecting", "queued", "no_worker_ready", "worker_lost", "model_starting", "overload", "overload_over", "server_draining"];
// These tell of something that has happened and needs no action.
const PASSING = ["worker_back", "context_rollover", "audio_skipped", "model_reopening", "companion_unavailable"];
const PASSING_MS = 5000;
const LOADING = "The models are still loading. The first start downloads them, which can take a few minutes.";

/**
 * All that is true now, with causes before their symptoms.
 * @param {Call} call @param {Readiness} readiness @param {Map<string, Notice & { at: number }>} news @returns {Notice[]}
 */
function truths({ state, conditions, microphone, video, session }, { status, loading, progress }, news) {
  const { connection, queue, modelLost, modelStarting, modelBehind, shuttingDown } = conditions;
  const inCall = state !== "idle";
  const hasNoModel = inCall && queue ? !queue.hasModel : status === "no worker is ready" && !(inCall && session);
  /** @param {string} code @param {unknown} holds @param {string} message */
  const fact = (code, holds, message) => (holds ? { code, message } : undefined);
  /** @param {string} code @param {boolean} holds */
  const told = (code, holds = true) => (holds ? news.get(code) : undefined);
  const down = `The connection to the gateway is down. Reconnecting.${navigator.onLine ? "" : " Check your network."}`;
  const loads = progress ? `The models are still loading: ${progress}.` : LOADING;
  return [
    fact("reconnecting", state === "reconnecting", connection === "moving" ? "The gateway is restarting. The call goes on in a moment." : down),
    fact("worker_lost", inCall && modelLost, "The model is gone. Please wait: the call goes on when it is back."),
    told("autoplay_blocked"),
    told("microphone_lost", microphone === "off"),
    told("other"),
    fact("server_draining", inCall && shuttingDown, "The gateway is shutting down, so this call will end soon."),
    fact("no_worker_ready", hasNoModel, loading ? loads : `No model is available. ${inCall ? "The" : "A"} call connects when one is.`),
    inCall && queue ? { code: "queued", message: describeQueue(queue) } : undefined,
    fact("model_starting", inCall && modelStarting, "The model is starting, and does not hear the call yet."),
    ...PASSING.map((code) => told(code, performance.now() - (news.get(code)?.at ?? 0) < PASSING_MS)),
    told("no_camera", video === "off"),
    fact("overload", inCall && modelBehind, "The model is slower than the call, so its answers may come late."),
  ].filter((each) => each !== undefined);
}

export class Notices {
  /** @type {Readiness} */
  readiness = {};
  /** The latest notice of each kind that the call's state does not tell. @type {Map<string, Notice & { at: number }>} */
  #news = new Map();
  /** @type {Set<string>} */
  #dismissed = new Set();
  #shown = "";
  #actionFor;

  /** @param {(code: string) => [string, () => unknown] | undefined} actionFor A notice's button: its label and job. */
  constructor(actionFor) { this.#actionFor = actionFor; }

  /** @param {Notice} notice */
  add({ code, message }, isEnding = false) {
    if (IN_STATE.includes(code) && !isEnding) return;
    const kind = [...PASSING, "autoplay_blocked", "microphone_lost", "no_camera"].includes(code) ? code : "other";
    this.#news.set(kind, { code, message: code === "model_reopening" ? "The model restarts in the next pause, and keeps the conversation." : message, at: performance.now() });
    this.#dismissed.delete(code);
  }

  clear() { this.#news.clear(); }

  /** @param {Call} call */
  draw(call) {
    const all = truths(call, this.readiness, this.#news);
    for (const [kind, notice] of this.#news) if (!all.includes(notice)) this.#news.delete(kind);
    this.#dismissed = new Set(all.map(({ code }) => code).filter((code) => this.#dismissed.has(code)));
    const { code = "", message = "" } = all.find((each) => !this.#dismissed.has(each.code)) ?? {};
    const [label, action] = this.#actionFor(code) ?? ["Dismiss"];
    const wasShown = this.#shown;
    this.#shown = code + message + label;
    if (this.#shown === wasShown) return; // A screen reader would say it again.
    const onclick = () => {
      this.#dismissed.add(code);
      this.draw(call);
      action?.();
    };
    element("notice").hidden = !code;
    element("notice-text").textContent = message.replace(/^./, (first) => first.toUpperCase());
    Object.assign(element("notice-action"), { textContent: label, onclick });
    element("key-field").hidden = code !== "invalid_api_key";
    if (code === "invalid_api_key") element("key").select();
  }
}
