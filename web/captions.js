// Turns the gateway's events into captions that hold only what was heard.
const LONGEST_CAPTION = 2000;

/** @param {any} item */
const textOf = (item) => (item.content ?? []).map((/** @type {any} */ part) => part.text ?? part.transcript ?? "").join("");

export class Captions {
  #growing = { id: "", text: "" };
  /** @type {string[]} */
  #cutIds = [];
  #show; #send;

  /**
   * @param {(caption: { id: string, role: string, text: string, interrupted: boolean }) => void} show
   * @param {(event: object) => void} send
   */
  constructor(show, send) {
    this.#show = show;
    this.#send = send;
  }

  /** @param {any} event */
  follow(event) {
    switch (event.type) {
      case "conversation.item.added":
        return event.item.role && this.#caption(event.item.id, event.item.role, textOf(event.item));
      case "conversation.item.input_audio_transcription.completed":
        return this.#caption(event.item_id, "user", event.transcript);
      case "response.output_audio_transcript.delta":
      case "response.output_text.delta": {
        if (this.#cutIds.includes(event.item_id)) return;
        const earlier = this.#growing.id === event.item_id ? this.#growing.text : "";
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

  /** @param {string} id @param {string} role @param {string} text */
  #caption(id, role, text, interrupted = false) { this.#show({ id, role, text: text.slice(-LONGEST_CAPTION), interrupted }); }
}
