// The captions, the model's pictures and the timeline. Text from a call is only ever set as text.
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

/** @param {{ id: string, role: string, text: string, interrupted: boolean }} caption */
export function showCaption({ id, role, text, interrupted }) {
  const log = element("captions");
  const following = log.scrollHeight - log.scrollTop - log.clientHeight < 60;
  const line = element(`caption-${id}`) ?? log.appendChild(make("p", { id: `caption-${id}`, className: role }));
  line.textContent = text.trim();
  line.classList.toggle("interrupted", interrupted);
  if (log.childElementCount > MAX_CAPTIONS) log.firstElementChild.remove();
  if (following) log.scrollTop = log.scrollHeight;
}

/** @param {any} unit @param {boolean} wantsComposites */
export function showPictures(unit, wantsComposites) {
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
