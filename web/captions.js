// Turns the gateway's events into captions that hold only what was heard.
const LONGEST_CAPTION = 2000;
const CHARACTERS_PER_MS = 0.015;

/** @typedef {{ id: string, role: string, text: string, interrupted: boolean, pending?: boolean, picture?: string, after?: string | null }} Caption */

/** @param {any} item */
const textOf = (item) => (item.content ?? []).map((/** @type {any} */ part) => part.text ?? part.transcript ?? "").join("");

export class Captions {
  #growing = { id: "", text: "" };
  /** The newest pieces of that text, and when each begins to play. @type {{ length: number, at: number }[]} */
  #pieces = [];
  #picture = { id: "", picture: "" };
  /** @type {string[]} */
  #cutIds = [];
  #show; #send;

  /**
   * @param {(caption: Caption) => void} show
   * @param {(event: object) => void} send
   */
  constructor(show, send) {
    this.#show = show;
    this.#send = send;
  }

  /** A message that the gateway does not have yet. With no text, it is taken back. @param {string} id @param {string} text */
  typed(id, text) { this.#show({ id, role: "user", text, interrupted: false, pending: true }); }

  /** After a hang-up the gateway cannot be asked what was heard, so that is estimated. */
  stop() {
    const { id, text } = this.#growing;
    const heard = (/** @type {number} */ at) => Math.max(0, performance.now() - at) * CHARACTERS_PER_MS;
    const begun = this.#pieces.findLastIndex(({ at }) => heard(at) > 0);
    const unheard = this.#pieces.reduce((sum, { length, at }, place) => sum + (place < begun ? 0 : Math.max(0, length - heard(at))), 0);
    const end = text.indexOf(" ", text.length - Math.floor(unheard));
    if (id && !this.#cutIds.includes(id)) this.#caption(id, "assistant", end < 0 ? text : text.slice(0, end), true);
  }

  /** @param {any} event @param {number} delayMs How long the newest audio waits to be played. */
  follow(event, delayMs) {
    switch (event.type) {
      case "response.output_payload":
        return this.#picture = { id: event.item_id, picture: event.payload.image };
      case "conversation.item.added":
        return event.item.role && this.#caption(event.item.id, event.item.role, textOf(event.item), false, event.previous_item_id);
      case "conversation.item.input_audio_transcription.completed":
        return this.#caption(event.item_id, "user", event.transcript);
      case "response.output_audio_transcript.delta":
      case "response.output_text.delta": {
        if (this.#cutIds.includes(event.item_id)) return;
        const earlier = this.#growing.id === event.item_id ? this.#growing.text : "";
        this.#pieces = [...(earlier ? this.#pieces.slice(-50) : []), { length: event.delta.length, at: performance.now() + delayMs }];
        this.#growing = { id: event.item_id, text: (earlier + event.delta).slice(-LONGEST_CAPTION) };
        return this.#caption(event.item_id, "assistant", this.#growing.text);
      }
      // The gateway has cut an interrupted reply to what was heard, so that is fetched.
      case "conversation.item.truncated":
        return this.#cut(event.item_id);
      case "output_audio_buffer.cleared":
      case "response.done": {
        const id = `item_${event.response_id ?? event.response.id}`;
        return id === this.#growing.id && (!event.response || event.response.status === "cancelled") && this.#cut(id);
      }
      case "conversation.item.retrieved":
        return this.#cutIds.includes(event.item.id) && this.#caption(event.item.id, "assistant", textOf(event.item), true);
    }
  }

  /** @param {string} id */
  #cut(id) {
    this.#cutIds = [...this.#cutIds.slice(-8), id];
    this.#send({ type: "conversation.item.retrieve", item_id: id });
  }

  /** @param {string} id @param {string} role @param {string} text @param {string | null} [after] */
  #caption(id, role, text, interrupted = false, after) {
    const { picture } = this.#picture.id === id ? this.#picture : {};
    this.#show({ id, role, text: text.slice(-LONGEST_CAPTION), interrupted, ...(picture && { picture }), ...(after !== undefined && { after }) });
  }
}
