// A question that needs a tool of a hosted MCP server, and an approval. Any error ends the process.
import { readFileSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { hostedMcpTool } from "@openai/agents-core";
import { RealtimeAgent, RealtimeSession } from "@openai/agents-realtime";

const [host, key, , folder] = process.argv.slice(2);
const user = { errors: [], text: "", approvals: [], outputs: [] };
console.error = (...words) => user.errors.push(words.join(" "));
const tools = [hostedMcpTool({ serverLabel: "house", serverUrl: process.env.MCP_URL, allowedTools: ["light"] })];
const session = new RealtimeSession(new RealtimeAgent({ name: "Assistant", tools }), { transport: "websocket", tracingDisabled: true });
const listed = new Promise((resolve) => session.on("mcp_tools_changed", resolve));
session.on("tool_approval_requested", (_context, _agent, { approvalItem }) => {
  user.approvals.push(approvalItem.rawItem.name);
  session.approve(approvalItem);
});
session.on("mcp_tool_call_completed", (_context, _agent, { output }) => user.outputs.push(output));
session.transport.on("audio_transcript_delta", ({ delta }) => (user.text += delta));
await session.connect({ url: `ws://${host}/v1/realtime`, apiKey: key });
await listed;

const question = readFileSync(`${folder}/question.pcm`);
for (let at = 0; !user.text.includes("Paris") && at < 60 * 48000; at += 4800) {
  session.sendAudio(new Uint8Array(at < question.length ? question.subarray(at, at + 4800) : 4800).buffer);
  await sleep(100);
}
session.close();
console.log(JSON.stringify(user));
process.stdin.destroy();
