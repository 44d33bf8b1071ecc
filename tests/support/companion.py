"""The real companion, on stand-ins for its three servers."""

import asyncio
import json
from contextlib import asynccontextmanager

from gateway.models.companion.model import Companion
from tests.support import stand_ins
from tests.support.servers import worker

QUESTION = "Is it raining in Paris?"
ARGUMENTS = {"city": "Paris", "request": QUESTION}


def think(body):
    """Calls the first tool for a question about rain, says any result, and otherwise says hello."""
    last = body["messages"][-1]
    results = [message["content"] for message in body["messages"] if message["role"] == "tool"]
    if "Later words" in str(last):
        return [{"content": "CANCELLED" if "Never mind" in last["content"] else "STANDS"}]
    if results and "NONE" not in str(last):
        return [{"content": f"It is {results[-1]}."}]
    if body.get("tools") and ("rain" in str(last["content"]) or "audio_url" in str(last)):
        tool = body["tools"][0]["function"]
        given = {name: ARGUMENTS[name] for name in tool["parameters"].get("properties", ())}
        return [
            {
                "tool_calls": [
                    {
                        "index": 0,
                        "id": "a",
                        "function": {"name": tool["name"], "arguments": json.dumps(given)},
                    }
                ]
            }
        ]
    return [{"content": "Hello there."}]


@asynccontextmanager
async def companion(slots=None, answer=think):
    async with stand_ins.Speech().running() as speech, stand_ins.ScriptedChat(answer).running() as chat:
        speech.transcript = QUESTION
        urls = {"stt_url": speech.url, "tts_url": speech.url, "llm_url": chat.url.removeprefix("chat+")}
        async with worker(await asyncio.to_thread(Companion, **urls), slots=slots) as served:
            served.speech, served.chat, served.urls = speech, chat, urls
            yield served
