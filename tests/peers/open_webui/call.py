"""Open WebUI's own Realtime router, from its wheel. This file plays its database and its browser.

Like the browser, it stops whatever is playing when a transcript comes, and asks for one reply at a time.
"""

import asyncio
import base64
import importlib.util
import json
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import AsyncMock, MagicMock

import aiohttp
from user import DIALECT, HOST, KEY, User

SETTINGS = {
    "audio.realtime.enabled": True,
    "audio.realtime.openai.api_base_url": f"http://{HOST}{DIALECT}",
    "audio.realtime.openai.api_key": KEY,
    "audio.realtime.model": "gpt-realtime",
    "audio.realtime.voice": "marin",
    "audio.realtime.transcription_model": "gpt-transcribe",
    "audio.realtime.prompt_template": "Use the chat model for questions.",
}
MODULES = "config env models.chats models.config models.models utils.access_control utils.auth utils.headers"
MORE_MODULES = "utils.json_codec utils.models utils.session_pool utils.voice_avatar"


def load_router(session):
    (package,) = importlib.util.find_spec("open_webui").submodule_search_locations
    rest = MagicMock(
        JSONCodec=json,
        ENABLE_FORWARD_USER_INFO_HEADERS=False,
        AIOHTTP_CLIENT_SESSION_SSL=True,
        get_session=AsyncMock(return_value=session),
    )
    rest.Config.get_many, rest.Models.get_model_by_id = (
        AsyncMock(return_value=SETTINGS),
        AsyncMock(return_value=None),
    )
    rest.get_verified_user_by_token = AsyncMock(return_value=SimpleNamespace(id="someone", role="admin"))
    rest.ModelVoice.model_validate.return_value.voice = None
    sys.modules |= {f"open_webui.{name}": rest for name in f"{MODULES} {MORE_MODULES}".split()}
    spec = importlib.util.spec_from_file_location("router", Path(package, "routers/audio/realtime.py"))
    spec.loader.exec_module(router := importlib.util.module_from_spec(spec))
    return router


class Browser:
    app = SimpleNamespace(state=SimpleNamespace(MODELS={"chat": {"id": "chat"}}))
    accept = close = AsyncMock()

    def __init__(self, user):
        self.user, self.inbox, self.ready = user, asyncio.Queue(), asyncio.Event()
        self.metadata, self.waiting, self.inputs, self.active = {}, [], set(), None
        self.send(type="auth", token="token", model_id="chat")

    def send(self, **event):
        self.inbox.put_nowait(json.dumps(event))

    async def receive_text(self):
        return await self.inbox.get()

    async def send_json(self, event):
        match event["type"]:
            case "bridge.error":
                self.user.errors.append(event["message"])
                self.ready.set()
            case "bridge.ready":
                self.send(type="bridge.context", messages=[])
                self.ready.set()
            case "conversation.item.input_audio_transcription.completed" if event["transcript"]:
                if self.active:
                    self.send(type="response.cancel", response_id=self.active)
                self.inputs.add(event["item_id"])
                self.send(type="bridge.context", messages=[{"role": "user", "content": event["transcript"]}])
                self.waiting.append({"type": "bridge.respond", "item_id": event["item_id"]})
            case "response.created":
                self.active = event["response"]["id"]
                self.metadata[self.active] = event["response"]["metadata"] or {}
            case "response.output_audio_transcript.delta":
                self.user.text += f"[{','.join(self.metadata[event['response_id']])}] {event['delta']}"
            case "response.output_item.done" if event["item"]["type"] == "function_call":
                if self.metadata[event["response_id"]].get("input_item_id") not in self.inputs:
                    self.user.errors.append("the function call is tied to no turn")
                self.call_id = event["item"]["call_id"]
                self.waiting.append({"type": "bridge.status", "status": "working"})
            case "response.done":
                self.active = None
                if event["response"]["status"] != "completed":
                    self.user.errors.append(f"a response was {event['response']['status']}")
                if "status" in self.metadata[event["response"]["id"]]:
                    self.send(
                        type="bridge.result",
                        call_id=self.call_id,
                        status="completed",
                        answer="sunny in Paris",
                    )
                    self.waiting.append({"type": "bridge.respond", "call_id": self.call_id})
        if self.waiting and not self.active:
            self.active = "asked"
            self.send(**self.waiting.pop(0))


async def main():
    browser = Browser(user := User())
    async with aiohttp.ClientSession() as session:
        call = asyncio.create_task(load_router(session).realtime_call(browser))
        await browser.ready.wait()
        async for _, chunk in user.microphone():
            if call.done():
                break
            browser.send(type="input_audio_buffer.append", audio=base64.b64encode(chunk).decode())
        call.cancel()
    user.report()


asyncio.run(main())
