// Typed messages, from when the user sends them until the gateway has them.
const MAX_WAITING = 100;

export class TypedMessages {
  /** By item id. @type {Map<string, { text: string, sent: boolean }>} */
  #waiting = new Map();
  #onUnsent;

  /** @param {(text: string, id: string) => void} onUnsent */
  constructor(onUnsent) { this.#onUnsent = onUnsent; }

  /** @param {string} text @returns {string} Its id, or nothing if too many wait already. */
  add(text) {
    const id = this.#waiting.size < MAX_WAITING ? `typed_${crypto.randomUUID()}` : "";
    if (id) this.#waiting.set(id, { text, sent: false });
    return id;
  }

  /** The events that create those which have not been sent. */
  *unsent() {
    for (const [id, message] of this.#waiting) {
      if (message.sent) continue;
      message.sent = true;
      const item = { id, type: "message", role: "user", content: [{ type: "input_text", text: message.text }] };
      yield { type: "conversation.item.create", event_id: id, item };
    }
  }

  /** @param {any} event */
  follow({ type, item, error }) {
    if (type === "conversation.item.added") this.#waiting.delete(item.id);
    if (type === "error") this.#handBack(error.event_id);
  }

  handBackAll() { for (const id of this.#waiting.keys()) this.#handBack(id); }

  /** @param {string} id */
  #handBack(id) {
    const message = this.#waiting.get(id);
    if (message && this.#waiting.delete(id)) this.#onUnsent(message.text, id);
  }
}
