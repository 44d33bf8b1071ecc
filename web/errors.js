/** A failure with a `code` to act on and a `message` to show. A refused key also has a `reason`. */
export class CallError extends Error {
  /** @param {string} code @param {string} message @param {string} [reason] */
  constructor(code, message, reason) {
    super(message);
    this.code = code;
    this.reason = reason;
  }
}

/** @type {Record<string, string>} */
const REFUSED_KEYS = {
  missing: "This gateway needs its API key. Enter the one that it was started with.",
  wrong: "That key is not one of this gateway's. Check it for a typo, and enter it again.",
  expired: "The client secret has expired. Get a new one from whoever gave it to you.",
  used: "The client secret was for one call, and has been used. Get a new one.",
};
export const unreachable = () => new CallError("unreachable", "The gateway cannot be reached. Check that it is running, and your network.");
const REFUSED_ORIGIN = `The gateway does not take calls from this site. Start it with --allow-origin ${location.origin}`;

/** @param {{ code: string, message: string, param?: string }} error The gateway's own. */
export function explained({ code, message, param = "" }) {
  if (code === "origin_not_allowed") return new CallError(code, REFUSED_ORIGIN);
  return code === "invalid_api_key" ? new CallError(code, REFUSED_KEYS[param] ?? message, param) : new CallError(code, message);
}

/**
 * `fetch`, with the gateway's refusals as `CallError`s.
 * @param {URL} url @param {string} key @param {RequestInit} options
 */
export async function request(url, key, options) {
  const headers = { ...options.headers, ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(url, { signal: AbortSignal.timeout(15000), ...options, headers }).catch(() => null);
  if (response?.ok) return response;
  if (!response) throw unreachable();
  const { error } = await response.json().catch(() => ({}));
  throw error ? explained(error) : new CallError("refused", `The gateway answered HTTP ${response.status}. Try again.`);
}

/** @param {NonNullable<import("./client.js").Conditions["queue"]>} queue */
export function describeQueue({ position, hasModel, turnAt }) {
  if (!hasModel) return "No model is available. The call connects when one is.";
  const leftS = Math.ceil(((turnAt ?? 0) - performance.now()) / 1000);
  return `Every slot is taken. You are number ${position} in the queue${leftS > 0 ? `, about ${leftS} s to go` : ""}.`;
}
