// The captions, the model's images and the timeline. Text from a call is only ever set as text.
const MAX_CAPTIONS = 200;
const TIMELINE_UNITS = 7;
const SMALLEST_SCALE_MS = 50;

/** @param {string} id @returns {any} */
export const element = (id) => document.getElementById(id);

/** @param {string} tag @param {object} properties @param {(Node | string)[]} children */
function make(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function clearPanels() {
  element("captions").replaceChildren();
  element("timeline").replaceChildren();
  element("base").hidden = element("composite").hidden = true;
}

// The captions follow the newest one unless the user has scrolled up. A change of size is not the user's doing.
const log = element("captions");
let [following, size] = [true, ""];
const sizeOfLog = () => `${log.clientWidth} ${log.clientHeight}`;
log.onscroll = () => { if (size === sizeOfLog()) following = log.scrollHeight - log.scrollTop - log.clientHeight < 60; };
new ResizeObserver(follow).observe(log);

function follow() {
  size = sizeOfLog();
  if (following) log.scrollTop = log.scrollHeight;
}

/**
 * A duplex model may answer before the user's turn is known to be over, so a line can belong further up.
 * @param {string} id @param {string} className @param {string | null} [after] Null is the very start.
 */
function addLine(id, className, after) {
  const next = after === null ? log.firstElementChild : element(`caption-${after}`)?.nextElementSibling;
  return log.insertBefore(make("p", { id: `caption-${id}`, className }), next?.matches(".assistant") ? next : null);
}

const TOOL_STATES = { called: "Called", awaits_approval: "Allow this?", running: "Running", completed: "Done", failed: "Failed" };

/** @param {import("./tool-calls.js").ToolCall} tool @param {(approve: boolean) => void} answer */
export function showToolCall({ id, name, arguments: given, state, error }, answer) {
  const line = element(`caption-${id}`) ?? addLine(id, "tool-call");
  line.replaceChildren(make("b", {}, `${TOOL_STATES[state]} `), name, make("code", {}, given), error ?? "");
  if (state === "awaits_approval") {
    const buttons = make("span", { className: "approval" });
    const button = (/** @type {string} */ label, /** @type {boolean} */ approve) =>
      make("button", { type: "button", onclick: () => { buttons.remove(); answer(approve); } }, label);
    buttons.append(button("Allow", true), button("Deny", false));
    line.append(buttons);
    following = true;
  }
  follow();
}

/** @param {import("./captions.js").Caption} caption */
export function showCaption({ id, role, text, interrupted, pending = false, picture, after }) {
  const line = element(`caption-${id}`) ?? addLine(id, role, after);
  line.textContent = text.trim();
  if (picture) line.prepend(make("img", { src: `data:image/jpeg;base64,${picture}`, alt: "What the model saw" }));
  line.classList.toggle("interrupted", interrupted);
  line.classList.toggle("pending", pending);
  if (log.childElementCount > MAX_CAPTIONS) log.firstElementChild.remove();
  follow();
}

/** @param {any} unit @param {boolean} wantsComposites */
export function showImages(unit, wantsComposites) {
  if (!wantsComposites) element("composite-label").textContent = "This model takes no composite";
  for (const [name, title] of [["base", "Base frame"], ...(wantsComposites ? [["composite", "Composite"]] : [])]) {
    const [image, label] = [element(name), element(`${name}-label`)];
    if (!unit[name] && unit.end_ms - unit.start_ms < 1000) continue; // A short unit may fall between two frames.
    image.hidden = !unit[name];
    label.textContent = unit[name] ? title : `${title}: none`;
    if (unit[name]) image.src = `data:image/jpeg;base64,${unit[name]}`;
  }
}

/** @param {any} unit */
export function showTiming(unit) {
  const worker = (unit.worker_ms ?? 0) + unit.queue_ms; // Waiting for the worker is the worker's doing.
  const times = { gateway: unit.round_trip_ms - worker, worker, playback: unit.playback_ms ?? 0 };
  const total = times.gateway + times.worker + times.playback;
  const parts = Object.entries(times);
  const title = parts.map(([name, ms]) => `${name} ${ms.toFixed(1)} ms`).join(", ");
  const bar = make("span", { className: "bar" }, ...parts.map(([className, ms]) => make("span", { className, ms })));
  const list = element("timeline");
  list.append(make("li", { title, total }, make("span", {}, unit.index), bar, make("span", {}, `${Math.round(total)} ms`)));
  if (list.childElementCount > TIMELINE_UNITS) list.firstElementChild.remove();
  const scale = Math.max(SMALLEST_SCALE_MS, ...Array.from(list.children, (row) => row.total));
  for (const part of list.querySelectorAll(".bar > *")) part.style.width = `${100 * part.ms / scale}%`;
}
