"""Plays a script into a gateway as one ordinary call, and collects what comes back."""

import asyncio
import time
from collections.abc import Callable, Iterator

import pybase64

from duplex.timeline import RATE
from gateway.base.errors import UserError
from gateway.base.tasks import in_background
from gateway.client.dialects import Message
from gateway.client.recorded_tools import RecordedTools
from gateway.client.script import AudioStep, Step
from gateway.client.transport import REPLY_RATE, Transport

ANSWER_TIMEOUT_S = 120
# Enough for voice detection to hear that a file's last words are over.
TRAILING_SILENCE_S = 1
LONGEST_TRAILING_SILENCE_S = 5
# A question about a live source waits this long, so that the model has an image of it.
FIRST_LOOK_S = 1


class Caller:
    def __init__(
        self,
        transport: Transport,
        show: Callable[[str, str], None],
        keep: Callable[[bytes], None],
        tools: RecordedTools,
    ) -> None:
        self._tools = tools
        self.replies = 0
        self._transport = transport
        self._show = show
        self._keep = keep
        self._session: Message = {}
        self._configured = asyncio.Event()
        self._reply_done = asyncio.Event()
        self._replying = False
        self._is_heard = False  # The gateway takes the turn to be open.
        self._last_error = "the connection was lost"

    async def run(
        self,
        script: Iterator[Step],
        text: str | None,
        real_time: bool,
        ends_turn: bool,
        asks_first: bool = False,
    ) -> None:
        """A recording has the ends of its turns in it. For any other file, `ends_turn` adds one."""
        async with in_background(self._speak(script, text, real_time, ends_turn, asks_first)):
            while message := await self._transport.receive():
                if message.get("type") == "session.created":
                    formats: Message = {
                        "input": {"format": {"rate": RATE}},
                        "output": {"format": {"rate": REPLY_RATE}},
                    }
                    # A recording brings its own setting. A faster replay would outrun the turn model.
                    if message["session"]["audio"]["input"]["turn_detection"] and ends_turn and real_time:
                        formats["input"]["turn_detection"] = {"type": "semantic_vad"}
                    await self._transport.send({"type": "session.update", "session": {"audio": formats}})
                elif message.get("type") == "session.closed" and message["reason"] == "client_closed":
                    return
                else:
                    self._take(message)
                for answer in self._tools.answers(message):
                    await self._transport.send(answer)
                for name in self._tools.lacking:
                    self._show("warning", f"The recording has no result for this call of {name}.")
        raise UserError(f"the call ended early: {self._last_error}")

    async def _speak(
        self, script: Iterator[Step], text: str | None, real_time: bool, ends_turn: bool, asks_first: bool
    ) -> None:
        await self._configured.wait()
        started, due_s = time.monotonic(), 0.0

        async def play(step: Step) -> None:
            await asyncio.sleep(started + step.due_s - time.monotonic() if real_time else 0)
            await self._transport.play(step)

        while step := await asyncio.to_thread(next, script, None):
            due_s = step.due_s
            await play(step)
            if text and asks_first and due_s > FIRST_LOOK_S:
                await self._transport.send(self._typed(text))
                await self._transport.send({"type": "response.create"})
                text = None
        is_duplex = self._session.get("capabilities", {}).get("duplex", False)
        if is_duplex and ends_turn and not real_time:
            await self._catch_up()
        # A duplex model that has spoken by itself needs no request.
        if not ends_turn or (is_duplex and self.replies and not self._replying):
            await asyncio.sleep(self._transport.media_lag_s)
        elif self._session["audio"]["input"]["turn_detection"]:
            for fiftieths in range(1, 50 * LONGEST_TRAILING_SILENCE_S + 1):
                if fiftieths > 50 * TRAILING_SILENCE_S and not (self._is_heard and real_time):
                    break
                await play(AudioStep(due_s + fiftieths / 50, bytes(2 * RATE // 50)))
        else:
            await asyncio.sleep(self._transport.media_lag_s)
            await self._ask({"type": "input_audio_buffer.commit"})
        if text:
            await self._until_reply_done(self._replying)
            await self._ask(self._typed(text))
        if not await self._tools.settled(is_duplex):
            raise UserError("the reply to a tool's result never ended")
        is_kept = real_time and self._session.get("recorded", False)  # A recording has only what was played.
        await self._transport.send({"type": "session.close", "after_playback": is_kept})
        await asyncio.sleep(ANSWER_TIMEOUT_S)
        raise UserError("the server did not close the call")

    async def _catch_up(self) -> None:
        """Wait until the gateway has read all that was sent, which its answer to an empty update shows."""
        self._configured.clear()
        await self._transport.send({"type": "session.update", "session": {}})
        try:
            await asyncio.wait_for(self._configured.wait(), ANSWER_TIMEOUT_S)
        except TimeoutError:
            raise UserError(f"the gateway did not catch up in {ANSWER_TIMEOUT_S} s") from None

    def _typed(self, text: str) -> Message:
        self._show("you", text)
        item = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]}
        return {"type": "conversation.item.create", "item": item}

    async def _ask(self, message: Message) -> None:
        self._reply_done.clear()
        await self._transport.send(message)
        await self._transport.send({"type": "response.create"})
        await self._until_reply_done(True)

    async def _until_reply_done(self, expected: bool) -> None:
        try:
            async with asyncio.timeout(ANSWER_TIMEOUT_S):
                if expected:
                    await self._reply_done.wait()
        except TimeoutError:
            raise UserError(f"no reply came in {ANSWER_TIMEOUT_S} s") from None

    def _take(self, message: Message) -> None:
        match message.get("type"):
            case "response.output_audio.delta":
                self._keep(pybase64.b64decode(message["delta"]))
            case "session.updated":
                if message["session"].get("recorded") and not self._session:
                    self._show("note", "This call is recorded.")
                self._session = message["session"]
                self._configured.set()
            case "session.queued" | "session.queue_update":
                self._show("waiting", f"number {message['position']} in the queue")
            case "conversation.item.input_audio_transcription.completed":
                self._show("you", message["transcript"])
            case "input_audio_buffer.speech_started" | "input_audio_buffer.speech_stopped":
                self._is_heard = message["type"].endswith("started")
            case "response.created":
                self._replying = True
                self._reply_done.clear()
            case "response.done":
                self._replying = False
                self._reply_done.set()
                response = message["response"]
                parts = [part for item in response["output"] for part in item.get("content", ())]
                if said := "".join(
                    part.get("transcript") or part.get("text") or "" for part in parts
                ).strip():
                    self.replies += 1
                    self._show(
                        "model", said + (" [interrupted]" if response["status"] == "cancelled" else "")
                    )
            case "gateway.warning":
                self._show("warning", message["message"])
            case "error":
                self._last_error = message["error"]["code"]
                self._show("error", message["error"]["message"])
            case "session.closed":
                self._last_error = message["reason"]
