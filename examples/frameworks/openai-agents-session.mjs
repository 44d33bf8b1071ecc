import { RealtimeAgent, RealtimeSession, tool } from "@openai/agents-realtime";
import { z } from "zod";

const getWeather = tool({
  name: "get_weather",
  description: "Tells the weather in a city.",
  parameters: z.object({ city: z.string() }),
  execute: async ({ city }) => `sunny in ${city}`,
});

export async function connect(host, key) {
  const agent = new RealtimeAgent({ name: "Assistant", instructions: "Answer briefly.", tools: [getWeather] });
  const session = new RealtimeSession(agent, { transport: "websocket" });
  await session.connect({ url: `ws://${host}/v1/realtime`, apiKey: key });
  return session;
}
