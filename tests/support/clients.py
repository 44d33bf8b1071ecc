"""A plain WebSocket client that remembers every event."""

import asyncio
import base64
import json
import time
from contextlib import asynccontextmanager

from openai import AsyncOpenAI
from openai.types.live import ServerEvent
from pydantic import TypeAdapter
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed

from gateway.base.tasks import in_background
from tests.support.media import level, pieces, silence, solid

LIVE_EVENT = TypeAdapter(ServerEvent)


def b64(data):
    return base64.b64encode(data).decode()


class Client:
    def __init__(self, socket):
        self.socket = socket
        self.events = []

    async def send(self, type, **fields):
        await self.socket.send(json.dumps({"type": type, **fields}))

    async def receive(self):
        return json.loads(await self.socket.recv())

    async def next(self, *types, timeout_s=30):
        """Read on to the next event of one of these types."""
        async with asyncio.timeout(timeout_s):
            while True:
                self.events.append(event := await self.receive())
                if event["type"] in types:
                    return event

    async def rest(self):
        try:
            await self.next()
        except ConnectionClosed:
            return self.events

    async def finish(self):
        await self.send("session.close")
        return await self.rest()

    async def configure(self, rate=16_000, turn_detection="keep", **session):
        audio = {side: {"format": {"type": "audio/pcm", "rate": rate}} for side in ("input", "output")}
        if turn_detection != "keep":
            audio["input"]["turn_detection"] = turn_detection
        await self.send("session.update", session={"type": "realtime", "audio": audio, **session})
        return await self.next("session.updated")

    async def append(self, data, chunk_bytes=6400, real_time=False):
        started = time.monotonic()
        for count, chunk in enumerate(pieces(data, chunk_bytes), 1):
            if real_time:
                await asyncio.sleep(started + count * chunk_bytes / 32_000 - time.monotonic())
            await self.send("input_audio_buffer.append", audio=b64(chunk))

    async def frame(self, image, **fields):
        await self.send("input_video_frame.append", image=b64(image), **fields)

    async def type(self, text):
        item = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]}
        await self.send("conversation.item.create", item=item)
        await self.send("response.create")

    def all(self, type):
        return [event for event in self.events if event["type"] == type]

    def errors(self):
        return [event["error"]["code"] for event in self.all("error")]

    def warnings(self):
        return [event["code"] for event in self.all("gateway.warning")]

    def audio(self, response_id=None):
        deltas = self.all("response.output_audio.delta")
        return b"".join(
            base64.b64decode(e["delta"]) for e in deltas if response_id in (None, e.get("response_id"))
        )

    def text(self):
        return "".join(event["delta"] for event in self.all("response.output_audio_transcript.delta"))


@asynccontextmanager
async def client(server, path="/v1/realtime", first="session.created", **options):
    async with connect(
        server.url + path, max_size=None, max_queue=None, compression=None, **options
    ) as socket:
        connected = Client(socket)
        if first:
            await connected.next(first)
        yield connected


def said(done):
    (part,) = done["response"]["output"][0]["content"]
    return part.get("transcript") or part.get("text") or ""


async def spoken_turn(call, seconds=1):
    for second in range(seconds):
        await call.frame(solid((second * 20, 0, 0)))
        await call.append(level(1000))
    await call.send("input_audio_buffer.commit")
    await call.send("response.create")


async def run_tools(call, *results):
    """Answer the tool calls of the next response, and return them and the response that follows."""
    asked = (await call.next("response.done", timeout_s=120))["response"]["output"]
    for item, result in zip(asked, results, strict=True):
        output = {"type": "function_call_output", "call_id": item["call_id"], "output": result}
        await call.send("conversation.item.create", item=output)
    await call.send("response.create")
    return asked, await call.next("response.done", timeout_s=120)


class SdkClient(Client):
    """OpenAI's SDK, with the helpers of the plain client."""

    async def send(self, type, **fields):
        await self.socket.send({"type": type, **fields})

    async def receive(self):
        return (await self.socket.recv()).model_dump(warnings=False)


@asynccontextmanager
async def sdk_client(server, first="session.created"):
    async with (
        AsyncOpenAI(base_url=f"{server.http}/v1", api_key="unused") as sdk,
        sdk.realtime.connect(model="gpt-realtime") as connection,
    ):
        call = SdkClient(connection)
        await call.next(first)
        yield call


class LiveClient(Client):
    """OpenAI's SDK in the Live protocol. Every event must be one of the SDK's own types."""

    async def send(self, type, **fields):
        await self.socket.send({"type": type, **fields})

    async def receive(self):
        return LIVE_EVENT.validate_json(await self.socket.recv_bytes(), strict=True).model_dump(
            exclude_unset=True
        )

    async def start(self, first="session.started", **session):
        audio = {"format": {"type": "audio/pcm", "rate": 16_000}}
        await self.send(
            "session.start", event_id="start", session={"model": "gpt-live-1", "audio": audio, **session}
        )
        return await self.next(first)

    async def append(self, data):
        await self.send("session.input_audio.append", audio=b64(data))

    def audio(self):
        return b"".join(base64.b64decode(e["delta"]) for e in self.all("session.output_audio.delta"))

    def text(self, side="output"):
        return "".join(event["delta"] for event in self.all(f"session.{side}_transcript.delta"))

    async def until(self, words):
        async with asyncio.timeout(60):
            while words not in self.text():
                await self.next("session.output_transcript.delta")


@asynccontextmanager
async def live_client(server, key="unused", sideband_of=None):
    async with AsyncOpenAI(base_url=f"{server.http}/v1", api_key=key) as sdk:
        opening = sdk.live.sideband.connect(session_id=sideband_of) if sideband_of else sdk.live.connect()
        async with opening as connection:
            call = LiveClient(connection)
            call.sdk = sdk
            yield call


@asynccontextmanager
async def microphone(call):
    """It is on in real time. Gives a function that says something into it."""
    waiting = []

    async def stream():
        started, count = time.monotonic(), 0
        while count := count + 1:
            await call.append(waiting.pop(0) if waiting else silence(0.1))
            await asyncio.sleep(started + count / 10 - time.monotonic())

    async with in_background(stream()):
        yield lambda pcm: waiting.extend(pieces(pcm + silence(0.1), 3200)[:-1])
