"""Stand-ins for Realtime servers that cannot be installed here. Each has the habits that its source shows."""

import asyncio
import base64
import itertools

from starlette.responses import JSONResponse
from starlette.routing import Route, WebSocketRoute

from tests.support.clients import b64
from tests.support.media import rms, tone
from tests.support.stand_ins import StandIn

SERVER_VAD = {"type": "server_vad", "create_response": True}


class Realtime(StandIn):
    """As OpenAI's reference describes it. A reply has a message for each entry of `reply_s`."""

    URL = "realtime+ws://127.0.0.1:{}"
    input_rate, reply_s, models_status, is_beta, is_slow = 24_000, (0.5,), 200, False, False
    ending = ("completed", None)
    usage = None

    def routes(self):
        self.events, self.responses, self._ids = [], 0, itertools.count()
        models = Route("/v1/models", lambda _: JSONResponse({"data": []}, self.models_status))
        return [models, WebSocketRoute("/v1/realtime", self.socket)]

    def got(self, kind):
        return [event for event in self.events if event["type"] == kind]

    def session(self):
        heard = {"format": {"type": "audio/pcm", "rate": self.input_rate}, **self.settings}
        return {
            "type": "realtime",
            "audio": {"input": heard, "output": {"format": {"type": "audio/pcm", "rate": 24_000}}},
        }

    async def converse(self, socket):
        self._socket, self.settings, self.buffer, self.open_response = (
            socket,
            self.first_settings(),
            b"",
            None,
        )
        self.events.clear()  # Those of the gateway's probe.
        await self.send("session.created", session=self.session())
        while event := await socket.receive_json():
            self.events.append(event)
            await getattr(
                self, event["type"].rpartition(".")[2] + "_" + event["type"].split(".")[0], self.other
            )(event)

    def first_settings(self):
        return {"turn_detection": SERVER_VAD}

    async def send(self, kind, **fields):
        await self._socket.send_json(
            {"type": kind.replace("output_", "") if self.is_beta else kind, **fields}
        )

    async def refuse(self, message):
        """None of the three servers below names the client's event."""
        await self.send("error", error={"type": "invalid_request_error", "code": None, "message": message})

    async def other(self, event):
        pass

    async def update_session(self, event):
        self.settings |= event["session"].get("audio", {}).get("input", {})
        await self.send("session.updated", session=self.session())

    async def append_input_audio_buffer(self, event):
        self.buffer += base64.b64decode(event["audio"])

    async def commit_input_audio_buffer(self, _, item_id=None):
        self.units.append(self.buffer)
        self.buffer, item_id = b"", item_id or f"turn{next(self._ids)}"
        await self.send("input_audio_buffer.committed", item_id=item_id)
        if self.settings.get("transcription") or self.is_beta:
            await self.send(
                "conversation.item.input_audio_transcription.completed", item_id=item_id, transcript="Hello."
            )

    async def create_response(self, _):
        self.responses += 1
        self.open_response = {"id": f"resp{next(self._ids)}"}
        await self.send("response.created", response=self.open_response)
        for place, seconds in enumerate(self.reply_s):
            item = {"item_id": f"said{self.responses}_{place}"}
            await self.send("response.output_audio_transcript.delta", delta="Hi. ", **item)
            await self.send("response.output_audio.delta", delta=b64(tone(seconds, 24_000)), **item)
        if not self.is_slow:
            await self.end(*self.ending)

    async def cancel_response(self, _):
        await self.end("cancelled", "client_cancelled")

    async def end(self, status, reason):
        if response := self.open_response:
            ended = {"status": status, "status_details": reason and {"reason": reason}, "usage": self.usage}
            self.open_response = None
            await self.send("response.done", response=response | ended)


class DetectsTurns(Realtime):
    """Its voice detection looks at the end of each append, and cannot be turned off."""

    is_speaking = False

    async def append_input_audio_buffer(self, event):
        await super().append_input_audio_buffer(event)
        was_speaking, self.is_speaking = self.is_speaking, rms(self.buffer[-2 * 24_000 * 2 :]) > 100
        self.received_ms = getattr(self, "received_ms", 0) + len(event["audio"]) * 3 / 4 / 48
        if was_speaking and not self.is_speaking:
            await self.turn_ended(f"turn{next(self._ids)}")


class Speaches(DetectsTurns):
    is_beta = True

    def session(self):
        formats = {"input_audio_format": "pcm16", "output_audio_format": "pcm16"}
        return (
            formats | {"input_audio_transcription": {"model": "Systran/faster-whisper-small"}} | self.settings
        )

    async def update_session(self, event):
        asked = event["session"]
        if asked.get("turn_detection", True) is None:
            return await self.refuse("turn_detection: Input should be a valid dictionary")
        self.require(
            "Systran" in asked.get("input_audio_transcription", {}).get("model", "Systran"),
            "it has no such model",
        )
        self.require("input_audio_format" not in asked, "the format cannot be set")
        self.settings |= {name: asked[name] for name in ("turn_detection",) if name in asked}
        return await self.send("session.updated", session=self.session())

    async def turn_ended(self, item_id):
        await self.send("input_audio_buffer.speech_stopped", item_id=item_id, audio_end_ms=self.received_ms)
        await self.commit_input_audio_buffer(None, item_id)


class LocalAI(DetectsTurns):
    """It answers each turn by itself, and its `speech_stopped` names no item."""

    async def update_session(self, event):
        await super().update_session(event)
        self.settings["turn_detection"] = SERVER_VAD

    def session(self):
        self.settings["turn_detection"] = SERVER_VAD
        return super().session()

    async def turn_ended(self, item_id):
        await self.send("input_audio_buffer.speech_stopped", audio_end_ms=1)
        await self.commit_input_audio_buffer(None, item_id)
        await asyncio.sleep(0.01)
        await self.create_response(None)


class LlamaCpp(Realtime):
    input_rate = 16_000

    def first_settings(self):
        return {"turn_detection": None}

    async def update_session(self, event):
        rate = (
            event["session"].get("audio", {}).get("input", {}).get("format", {}).get("rate", self.input_rate)
        )
        if rate != self.input_rate:
            await self.refuse("the input rate must be 16000")
        await self.send("session.updated", session=self.session())

    async def create_conversation(self, event):
        item = event["item"]
        if item["type"] == "message" and (item["role"], item["content"][0]["type"]) != ("user", "input_text"):
            await self.refuse("only a user's input_text is supported")

    async def other(self, event):
        await self.refuse(f"{event['type']} is not supported")
