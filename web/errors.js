/** A failure with a `code` to act on and a `message` to show. */
export class CallError extends Error {
  constructor(code, message) {
    super(message);
    this.code = code;
  }
}

/** `fetch`, with the gateway's refusals as `CallError`s. */
export async function request(url, key, options = {}) {
  const headers = { ...options.headers, ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(url, { ...options, headers, signal: AbortSignal.timeout(15000) }).catch(() => {
    throw new CallError("unreachable", "The gateway cannot be reached. Is it still running?");
  });
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  throw new CallError(error?.code ?? "refused", error?.message ?? `The gateway answered HTTP ${response.status}.`);
}
