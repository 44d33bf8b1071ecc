// Joins the page's controls to a DuplexCall.
import { DuplexCall } from "./client.js";
import { clearPanels, element, showCaption, showPictures, showTiming } from "./panels.js";

const STATES = {
  idle: "Not connected", connecting: "Connecting…", waiting: "Waiting", reconnecting: "Reconnecting…",
  listening: "Listening", hearing: "Hearing you", thinking: "Thinking", speaking: "Speaking",
};
const LOADING = "The models are still loading. The first start downloads them, which can take a few minutes.";
// These notices no longer hold once the call is live.
const WAITING_CODES = ["queued", "no_worker_ready"];
const LIVE_CONTROLS = ["mute", "camera-off", "switch", "share", "interrupt", "answer", "typed", "send"];
const INVITATION = element("placeholder-text").textContent;

let call = null;
let noticeCode = null;

const transportChoice = (value) => document.querySelector(`[name=transport]${value ? `[value=${value}]` : ":checked"}`);
const pressed = (id) => element(id).getAttribute("aria-pressed") === "true";
const press = (id, on) => element(id).setAttribute("aria-pressed", on);

const ACTIONS = {
  autoplay_blocked: ["Turn on sound", () => call.resumeSound()],
  connection_lost: ["Call again", start],
  webrtc_unreachable: ["Use WebSocket", () => { transportChoice("websocket").checked = true; start(); }],
};

function showNotice(notice) {
  noticeCode = notice?.code ?? null;
  element("notice").hidden = !notice;
  if (!notice) return;
  const [label, action] = ACTIONS[notice.code] ?? ["Dismiss"];
  const reworded = { no_worker_ready: LOADING, invalid_api_key: "This gateway needs its API key. Enter it under Settings." };
  element("notice-text").textContent = reworded[notice.code] ?? notice.message.replace(/^./, (first) => first.toUpperCase());
  Object.assign(element("notice-action"), { hidden: false, textContent: label, onclick() { showNotice(null); action?.(); } });
  if (notice.code === "invalid_api_key") {
    element("key-field").hidden = false;
    element("key").focus();
  }
}

function showState(state) {
  const session = state === "idle" ? null : call.session;
  document.body.dataset.state = state;
  element("state").textContent = STATES[state];
  element("start").textContent = state === "idle" ? "Start call" : "Hang up";
  element("transport").disabled = state !== "idle";
  for (const id of LIVE_CONTROLS) element(id).disabled = !session;
  if (!session) return;
  const { worker, duplex, features } = session.capabilities;
  element("typed").disabled = element("send").disabled = !features.includes("text_input");
  element("answer").hidden = duplex || Boolean(session.audio.input.turn_detection);
  const echo = call.echoCancelled ? "echo cancellation on" : "no echo cancellation: use headphones";
  element("facts").textContent = `${worker} · ${transportChoice().labels[0].textContent.trim()} · ${echo}`;
  if (WAITING_CODES.includes(noticeCode)) showNotice(null);
}

function showVideo(source) {
  element("placeholder").hidden = source !== "off";
  element("placeholder-text").textContent = call ? "The camera is off." : INVITATION;
  press("camera-off", Boolean(call) && source === "off");
  press("share", source === "screen");
}

function start() {
  showNotice(null);
  clearPanels();
  press("mute", false);
  call = new DuplexCall({
    transport: transportChoice().value,
    video: element("preview"),
    key: element("key").value.trim(),
    model: new URLSearchParams(location.search).get("model") ?? "",
    instructions: element("instructions").value,
    unitReports: "pictures",
  });
  const handlers = {
    state: showState,
    video: showVideo,
    caption: showCaption,
    notice: (notice) => showNotice(notice.code === "overload_over" ? null : notice),
    levels({ you, model }) { [element("level-you").value, element("level-model").value] = [you, model]; },
    unit(unit) {
      showPictures(unit, call.session?.capabilities.composites);
      showTiming(unit);
    },
    ended(error) {
      call = null;
      showVideo("off");
      showNotice(error);
    },
  };
  for (const [type, handle] of Object.entries(handlers)) call.addEventListener(type, ({ detail }) => handle(detail));
  call.start();
}

async function watchReadiness() {
  const { status } = await fetch("readyz").then((response) => response.json()).catch(() => ({}));
  const ready = status !== "no worker is ready";
  if (!ready && !noticeCode) showNotice({ code: "no_worker_ready" });
  if (ready && noticeCode === "no_worker_ready") showNotice(null);
  if (!ready) setTimeout(watchReadiness, 1000);
}

element("start").onclick = () => (call ? call.hangUp() : start());
element("mute").onclick = () => { press("mute", !pressed("mute")); call.setMuted(pressed("mute")); };
element("camera-off").onclick = () => call.setVideo(pressed("camera-off") ? "camera" : "off");
element("switch").onclick = () => call.setVideo("next-camera");
element("share").onclick = () => call.setVideo(pressed("share") ? "unshare" : "screen");
element("share").hidden = !navigator.mediaDevices?.getDisplayMedia;
element("interrupt").onclick = () => call.interrupt();
element("answer").onclick = () => call.finishTurn();
element("instructions").onchange = ({ target }) => call?.setInstructions(target.value);
element("typing").onsubmit = (event) => {
  event.preventDefault();
  if (element("typed").value.trim()) call.say(element("typed").value);
  element("typed").value = "";
};
addEventListener("keydown", ({ key, target, ctrlKey, metaKey, altKey }) => {
  if (key === "Escape") element("interrupt").click();
  const typing = target.matches("textarea, input:not([type=radio])");
  if (key.toLowerCase() === "m" && !typing && !ctrlKey && !metaKey && !altKey) element("mute").click();
});
addEventListener("pagehide", () => call?.hangUp());

// A link can carry a client secret, which the address bar never sends to a server: /#key=ek_...
element("key").value = new URLSearchParams(location.hash.slice(1)).get("key") ?? "";
watchReadiness();
