// What a call asks of the gateway over HTTP.
import { CallError, explained, request } from "./errors.js";

/**
 * A browser cannot see why a WebSocket was refused, so the key is tried here first.
 * @param {URL | string} url @param {any} given A key, a secret, or the answer that minted a secret.
 * @returns {Promise<string>} A client secret, or nothing if the gateway needs none.
 */
export async function clientSecret(url, given) {
  const key = given?.value ?? given ?? "";
  if (typeof key !== "string") throw new CallError("invalid_option", "The option key must be a string, or a function that gives one.");
  // No header can carry such a key, and the browser would report that as a network failure.
  if (/[^ -~]/.test(key)) throw explained({ code: "invalid_api_key", message: "", param: "wrong" });
  const probe = new URL("v1/realtime/ice_servers", url);
  try {
    if (key.startsWith("ek_")) return await request(probe, key, { method: "POST" }).then(() => key);
    const response = await request(new URL("v1/realtime/client_secrets", url), key, { method: "POST" });
    return key && (await response.json()).value;
  } catch (error) {
    // The browser hides the answer to a request with a key from a refused site, but not to one without.
    if (key && error instanceof CallError && error.code === "unreachable") {
      await request(probe, "", { method: "POST" }).catch((cause) => { if (cause.code === "origin_not_allowed") throw cause; });
    }
    throw error;
  }
}

// The gateway may not know yet that these calls are over. A new call would wait in the queue behind them.
/** @type {Map<string, string>} */
const abandoned = new Map();

/**
 * Ends a call whose own connection may be dead. If the gateway cannot be reached, `hangUpAbandoned` tries again.
 * @param {URL | string} url @param {string} key @param {string} id
 */
export function hangUp(url, key, id) {
  abandoned.set(new URL(`v1/realtime/calls/${id}`, url).href, key);
  return hangUpAbandoned();
}

export async function hangUpAbandoned() {
  await Promise.all([...abandoned].map(async ([call, key]) => {
    const asking = request(new URL(call), key, { method: "DELETE", keepalive: true, signal: AbortSignal.timeout(3000) });
    if (await asking.then(() => true, (error) => error.code !== "unreachable")) abandoned.delete(call);
  }));
}
