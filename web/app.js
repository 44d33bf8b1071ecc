// Joins the page's controls to a DuplexCall. It keeps no state of the call, and only draws the call's own.
import { DuplexCall } from "./client.js";
import { Notices } from "./notices.js";
import { clearPanels, element, showCaption, showImages, showTiming, showToolCall } from "./panels.js";

const STATES = {
  idle: "Not connected", connecting: "Connecting…", waiting: "Waiting", reconnecting: "Reconnecting…",
  recovering: "Model lost", listening: "Listening", hearing: "Hearing you", thinking: "Thinking", speaking: "Speaking",
};
// A second press of Enter on Hang up would start a new call.
const SECOND_PRESS_MS = 700;
const INVITATION = element("placeholder-text").textContent;
const TYPING_PAUSE_MS = 400;

let call = new DuplexCall();
/** Why the last call ended. @type {string | undefined} */
let endCode;
let hungUpAt = -Infinity;
let instructionsTimer = 0;

/** @type {Record<string, [string, () => unknown]>} */
const ACTIONS = {
  autoplay_blocked: ["Turn on sound", () => call.resumeSound()],
  invalid_api_key: ["Call", start],
  microphone_lost: ["Reconnect", () => call.reopenMicrophone()],
  no_microphone: ["Try again", () => (call.state === "idle" ? start() : call.reopenMicrophone())],
};

const notices = new Notices((code) => ACTIONS[code] ?? (call.state === "idle" && code === endCode ? ["Call again", start] : undefined));

/** @param {import("./client.js").Notice} notice */
function showNotice(notice) {
  notices.add(notice);
  notices.draw(call);
}

function draw() {
  const { state, microphone, video } = call;
  const inCall = state !== "idle";
  const session = inCall ? call.session : null;
  const { worker, duplex, features = ["text_input"] } = session?.capabilities ?? {};
  document.body.dataset.state = state;
  element("state").textContent = STATES[state];
  element("recorded").hidden = !session?.recorded;
  element("start").textContent = inCall ? "Hang up" : "Start call";
  element("transport").disabled = inCall;
  for (const id of ["switch", "share", "interrupt", "answer"]) element(id).disabled = !session;
  element("camera-off").disabled = !inCall;
  element("mute").disabled = microphone === "off";
  element("typed").disabled = element("send").disabled = !inCall || !features.includes("text_input");
  element("answer").hidden = !session || duplex || Boolean(session.audio.input.turn_detection);
  element("mute").ariaPressed = String(microphone === "muted");
  element("camera-off").ariaPressed = String(inCall && call.wantedVideo === "off");
  element("share").ariaPressed = String(video === "screen");
  element("placeholder").hidden = video !== "off";
  element("placeholder-text").textContent = session ? "The camera is off." : INVITATION;
  const echo = microphone === "off" ? "no microphone" : call.echoCancelled ? "echo cancellation on" : "no echo cancellation: use headphones";
  element("facts").textContent = session ? `${worker} · ${call.transport === "webrtc" ? "WebRTC" : "WebSocket"} · ${echo}` : "";
  const wanted = element("instructions").value;
  element("applied").textContent = !session || !(wanted || session.instructions) ? "" : session.instructions === wanted ? "applied" : "not applied yet";
  notices.draw(call);
}

function start() {
  notices.clear();
  clearPanels();
  call = new DuplexCall({
    transport: element("webrtc").checked ? "webrtc" : "websocket",
    video: element("preview"),
    key: element("key").value.trim(),
    model: new URLSearchParams(location.search).get("model") ?? "",
    instructions: element("instructions").value,
    unitReports: "thumbnails",
    mcpEvents: true,
  });
  for (const type of /** @type {const} */ (["state", "session", "microphone", "video"])) call.on(type, draw);
  call.on("caption", showCaption);
  call.on("tool", (tool) => showToolCall(tool, (approve) => call.approve(tool.approvalId ?? "", approve)));
  call.on("notice", showNotice);
  call.on("levels", ({ you, model }) => { [element("level-you").value, element("level-model").value] = [you, model]; });
  call.on("unit", (unit) => {
    showImages(unit, call.session?.capabilities.composites);
    showTiming(unit);
  });
  call.on("unsent", (text) => { element("typed").value = `${element("typed").value} ${text}`.trim(); });
  call.on("ended", (cause) => {
    notices.clear();
    for (const buttons of document.querySelectorAll("#captions .approval")) buttons.remove();
    endCode = cause?.code;
    if (cause) notices.add(cause, true);
    notices.draw(call);
  });
  call.start();
}

async function watchReadiness() {
  if (!call.session || call.state === "idle") {
    notices.readiness = await fetch("readyz?queue").then((response) => response.json()).catch(() => ({}));
    notices.draw(call);
  } else notices.readiness = {};
  setTimeout(watchReadiness, 2000);
}

// A link can carry a client secret, which the address bar never sends to a server: /#key=ek_...
function readKey() {
  element("key").value = new URLSearchParams(location.hash.slice(1)).get("key") ?? element("key").value;
  if (call.state === "idle") notices.clear();
  notices.draw(call);
}

element("start").onclick = (/** @type {MouseEvent} */ { detail: clicks }) => {
  if (clicks > 1) return; // The second half of a double click would undo the first.
  if (call.state !== "idle") {
    hungUpAt = performance.now();
    call.hangUp();
  } else if (clicks || performance.now() - hungUpAt > SECOND_PRESS_MS) start();
};
element("mute").onclick = () => call.setMuted(call.microphone !== "muted");
element("camera-off").onclick = () => {
  call.setVideo(call.wantedVideo === "off" ? "camera" : "off");
  draw();
};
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

setInterval(() => notices.draw(call), 500);
readKey();
watchReadiness();
