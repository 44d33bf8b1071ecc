// The options of a DuplexCall. A mistake in one is named when the call starts.
import { clientSecret } from "./access.js";
import { CallError } from "./errors.js";

const DEFAULTS = { transport: "websocket", video: null, key: "", model: "", instructions: "", unitReports: "none", mcpEvents: false };

/** @param {string} name @param {string} what */
const invalid = (name, what) => new CallError("invalid_option", `The option ${name} ${what}.`);

/**
 * @param {import("./client.js").Options} given
 * @returns {{ options: Required<import("./client.js").Options> & { url: string, video: HTMLVideoElement }, mistake?: CallError }}
 */
export function readOptions(given) {
  const defaults = { url: new URL(".", import.meta.url), ...DEFAULTS };
  /** @type {any} */
  const options = { ...defaults, ...Object.fromEntries(Object.entries(given).filter(([, value]) => value !== undefined)) };
  const url = String(options.url).replace(/^ws/, "http");
  const video = options.video instanceof HTMLVideoElement ? options.video : document.createElement("video");
  const unknown = Object.keys(options).find((name) => !Object.hasOwn(defaults, name));
  const mistake = [
    unknown && invalid(unknown, `does not exist. The options are ${Object.keys(defaults).join(", ")}`),
    !["websocket", "webrtc"].includes(options.transport) && invalid("transport", 'must be "websocket" or "webrtc"'),
    !(URL.canParse(url) && /^https?:\/\//i.test(url)) && invalid("url", "must be a whole URL, such as https://gateway.example/"),
    options.video && options.video !== video && invalid("video", 'must be a video element, such as document.querySelector("video")'),
  ].find(Boolean);
  return { options: { ...options, url, video }, mistake };
}

/** @param {string} url @param {import("./client.js").Options["key"]} key */
export async function secretFrom(url, key) {
  if (typeof key !== "function") return clientSecret(url, key);
  let given;
  try {
    given = await key();
  } catch (/** @type {any} */ error) {
    throw invalid("key", `is a function that failed: ${error?.message ?? error}`);
  }
  return clientSecret(url, given).catch((error) => {
    // The visitor has typed no key, so must not be told to check it.
    if (["wrong", "missing"].includes(error.reason)) error.message = "The function of the option key gave something that is not a client secret of this gateway.";
    throw error;
  });
}
