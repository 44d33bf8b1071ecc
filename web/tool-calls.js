// Follows the tool calls of a call, for a page that shows them and asks for approvals.
const REMEMBERED = 64;

/**
 * @typedef {object} ToolCall
 * @property {string} id
 * @property {string} name With its MCP server's name in front, if it has one.
 * @property {string} arguments JSON, as the model wrote it.
 * @property {"called" | "awaits_approval" | "running" | "completed" | "failed"} state
 * @property {string} [error]
 * @property {string} [approvalId]
 */

export class ToolCalls {
  /** @type {Map<string, ToolCall>} */
  #calls = new Map();
  #show;

  /** @param {(call: ToolCall) => void} show */
  constructor(show) { this.#show = show; }

  /** @param {any} event */
  follow({ type, item, item_id: id, arguments: given }) {
    const name = [item?.server_label, item?.name].filter(Boolean).join(": ");
    if (type === "conversation.item.added" && ["mcp_call", "function_call"].includes(item.type)) {
      this.#calls.set(item.id, { id: item.id, name, arguments: item.arguments, state: "called" });
      if (this.#calls.size > REMEMBERED) this.#calls.delete([...this.#calls.keys()][0]);
    } else if (type.endsWith("_call_arguments.done")) {
      this.#change(id, { arguments: given });
    } else if (type === "response.mcp_call.in_progress") {
      this.#change(id, { state: "running" });
    } else if (type === "conversation.item.done" && item.type === "mcp_call") {
      this.#change(item.id, item.error ? { state: "failed", error: item.error.message } : { state: "completed" });
    } else if (type === "conversation.item.done" && item.type === "mcp_approval_request") {
      // The request does not name its call's item.
      const call = [...this.#calls.values()].find((each) => each.state === "called" && each.name === name && each.arguments === item.arguments);
      if (call) this.#change(call.id, { state: "awaits_approval", approvalId: item.id });
    }
  }

  /** @param {string} id @param {Partial<ToolCall>} changes */
  #change(id, changes) {
    const call = this.#calls.get(id);
    if (call) this.#show({ ...Object.assign(call, changes) });
  }
}
