// Joins the page's controls to a DuplexCall. It keeps no state of the call, and only draws the call's own.
import { DuplexCall } from "./client.js";
import { clearPanels, element, showCaption, showPictures, showTiming } from "./panels.js";

const STATES = {
  idle: "Not connected", connecting: "Connecting…", waiting: "Waiting", reconnecting: "Reconnecting…",
  recovering: "Model lost", listening: "Listening", hearing: "Hearing you", thinking: "Thinking", speaking: "Speaking",
};
/** @type {Record<string, string>} */
const REWORDED = {
  no_worker_ready: "The models are still loading. The first start downloads them, which can take a few minutes.",
  worker_lost: "The model is gone. Stay on the line: the call goes on when it is back.",
};
// For each notice, the states in which it holds.
/** @type {Record<string, string[]>} */
const ONLY_WHILE = { queued: ["waiting"], no_worker_ready: ["idle", "connecting", "waiting"], reconnecting: ["reconnecting"] };
const PASSING = ["worker_back", "context_rollover"];
const INVITATION = element("placeholder-text").textContent;
const TYPING_PAUSE_MS = 400;

let call = new DuplexCall();
let noticeCode = "";
let instructionsTimer = 0;

/** @type {Record<string, [string, () => unknown]>} */
const ACTIONS = {
  autoplay_blocked: ["Turn on sound", () => call.resumeSound()],
  connection_lost: ["Call again", start],
  unreachable: ["Call again", start],
  invalid_api_key: ["Call", start],
  microphone_lost: ["Reconnect", () => call.reopenMicrophone()],
  no_microphone: ["Try again", () => (call.state === "idle" ? start() : call.reopenMicrophone())],
};

/** @param {{ code: string, message: string } | null} notice */
function showNotice(notice) {
  noticeCode = notice?.code ?? "";
  element("notice").hidden = !notice;
  element("key-field").hidden = noticeCode !== "invalid_api_key";
  if (!notice) return;
  const [label, action] = ACTIONS[notice.code] ?? ["Dismiss"];
  element("notice-text").textContent = REWORDED[notice.code] ?? notice.message.replace(/^./, (first) => first.toUpperCase());
  Object.assign(element("notice-action"), { textContent: label, onclick() { showNotice(null); action?.(); } });
  if (notice.code === "invalid_api_key") element("key").select();
  if (PASSING.includes(notice.code)) setTimeout(() => noticeCode === notice.code && showNotice(null), 5000);
}

function draw() {
  const { state, microphone, video } = call;
  const inCall = state !== "idle";
  const session = inCall ? call.session : null;
  const { worker, duplex, features = ["text_input"] } = session?.capabilities ?? {};
  document.body.dataset.state = state;
  element("state").textContent = STATES[state];
  element("start").textContent = inCall ? "Hang up" : "Start call";
  element("transport").disabled = inCall;
  for (const id of ["camera-off", "switch", "share", "interrupt", "answer"]) element(id).disabled = !session;
  element("mute").disabled = microphone === "off";
  element("typed").disabled = element("send").disabled = !inCall || !features.includes("text_input");
  element("answer").hidden = !session || duplex || Boolean(session.audio.input.turn_detection);
  element("mute").ariaPressed = String(microphone === "muted");
  element("camera-off").ariaPressed = String(Boolean(session) && video === "off");
  element("share").ariaPressed = String(video === "screen");
  element("placeholder").hidden = video !== "off";
  element("placeholder-text").textContent = session ? "The camera is off." : INVITATION;
  const echo = microphone === "off" ? "no microphone" : call.echoCancelled ? "echo cancellation on" : "no echo cancellation: use headphones";
  element("facts").textContent = session ? `${worker} · ${call.transport === "webrtc" ? "WebRTC" : "WebSocket"} · ${echo}` : "";
  const wanted = element("instructions").value;
  element("applied").textContent = !session || !(wanted || session.instructions) ? "" : session.instructions === wanted ? "applied" : "not applied yet";
  if (ONLY_WHILE[noticeCode]?.includes(state) === false) showNotice(null);
}

function start() {
  showNotice(null);
  clearPanels();
  call = new DuplexCall({
    transport: element("webrtc").checked ? "webrtc" : "websocket",
    video: element("preview"),
    key: element("key").value.trim(),
    model: new URLSearchParams(location.search).get("model") ?? "",
    instructions: element("instructions").value,
    unitReports: "thumbnails",
  });
  for (const type of /** @type {const} */ (["state", "session", "microphone", "video"])) call.on(type, draw);
  call.on("caption", showCaption);
  call.on("notice", (notice) => {
    if (notice.code !== "overload_over") showNotice(notice);
    else if (noticeCode === "overload") showNotice(null);
  });
  call.on("levels", ({ you, model }) => { [element("level-you").value, element("level-model").value] = [you, model]; });
  call.on("unit", (unit) => {
    showPictures(unit, call.session?.capabilities.composites);
    showTiming(unit);
  });
  call.on("unsent", (text) => { element("typed").value = `${element("typed").value} ${text}`.trim(); });
  call.on("ended", showNotice);
  call.start();
}

async function watchReadiness() {
  const { status } = await fetch("readyz").then((response) => response.json()).catch(() => ({}));
  const ready = status !== "no worker is ready";
  if (!ready && !noticeCode) showNotice({ code: "no_worker_ready", message: "" });
  if (ready && noticeCode === "no_worker_ready") showNotice(null);
  if (!ready) setTimeout(watchReadiness, 1000);
}

// A link can carry a client secret, which the address bar never sends to a server: /#key=ek_...
function readKey() {
  element("key").value = new URLSearchParams(location.hash.slice(1)).get("key") ?? element("key").value;
  if (noticeCode === "invalid_api_key") showNotice(null);
}

element("start").onclick = (/** @type {MouseEvent} */ { detail: clicks }) => {
  if (clicks > 1) return; // The second half of a double click would undo the first.
  if (call.state === "idle") start();
  else call.hangUp();
};
element("mute").onclick = () => call.setMuted(call.microphone !== "muted");
element("camera-off").onclick = () => call.setVideo(call.video === "off" ? "camera" : "off");
element("switch").onclick = () => call.setVideo("next-camera");
element("share").onclick = () => call.setVideo(call.video === "screen" ? "unshare" : "screen");
element("share").hidden = !navigator.mediaDevices?.getDisplayMedia;
element("interrupt").onclick = () => call.interrupt();
element("answer").onclick = () => call.finishTurn();
element("instructions").oninput = () => {
  clearTimeout(instructionsTimer);
  instructionsTimer = setTimeout(() => call.setInstructions(element("instructions").value), TYPING_PAUSE_MS);
  draw();
};
element("key").onkeydown = (/** @type {KeyboardEvent} */ { key }) => { if (key === "Enter") start(); };
element("typing").onsubmit = (/** @type {Event} */ event) => {
  event.preventDefault();
  const text = element("typed").value;
  element("typed").value = "";
  if (text.trim()) call.say(text);
};
addEventListener("keydown", ({ key, target, ctrlKey, metaKey, altKey }) => {
  if (key === "Escape") element("interrupt").click();
  const typing = target instanceof Element && target.matches("textarea, input:not([type=radio])");
  if (key.toLowerCase() === "m" && !typing && !ctrlKey && !metaKey && !altKey) element("mute").click();
});
addEventListener("pagehide", () => call.hangUp());
addEventListener("hashchange", readKey);

readKey();
watchReadiness();
