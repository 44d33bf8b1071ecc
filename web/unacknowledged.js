// Events that must survive a lost connection. Each has a number, so the gateway takes it only once.

/** Media would be stale by then, and the others belong to one connection. */
const NEVER_SENT_AGAIN = /^(input_\w+\.append|playback\.ack|session\.(resume|event_ack|heartbeat|close))$/;

export class UnacknowledgedEvents {
  /** Each is kept for one round trip, or until the call resumes or ends. @type {{ client_event_seq: number }[]} */
  #events = [];
  #lastSeq = 0;
  #write;

  /** @param {(event: object) => void} write */
  constructor(write) { this.#write = write; }

  /** @param {any} event */
  send(event) {
    if (NEVER_SENT_AGAIN.test(event.type)) return this.#write(event);
    const numbered = { ...event, client_event_seq: ++this.#lastSeq };
    this.#write(numbered);
    this.#events.push(numbered);
    this.#write({ type: "session.heartbeat" }); // Its answer says what has arrived.
  }

  sendAgain() { for (const event of this.#events) this.#write(event); }

  /** @param {{ client_event_seq?: number }} event From the gateway. */
  follow({ client_event_seq: arrived }) {
    if (arrived) this.#events = this.#events.filter((event) => event.client_event_seq > arrived);
  }
}
