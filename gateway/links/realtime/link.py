"""Turns and replies on a server that keeps the conversation. The gateway decides when each happens."""

import asyncio
import math
from abc import abstractmethod
from collections import deque
from dataclasses import dataclass

from msgspec.structs import asdict, replace

from duplex.contract import Cue, Done, Output, Prompt, Request, Stop, Transcript, Turn, Unit
from duplex.input.recent_media import RecentMedia
from gateway.links.realtime.items import ServerItems
from gateway.links.websocket.upstream import Message, UpstreamEndpoint, UpstreamLink
from gateway.prompts.turn_images import with_images
from gateway.protocols.server_events import ServerError, ServerEvent, decode_event

# For a server to confirm a commit, to transcribe it, to start a response, or to end one that is cancelled.
CONFIRM_S = 10
RESPOND = "respond"  # The event id of a request for a response.


@dataclass
class Response:
    epoch: int
    item_id: str
    due_at: float  # For its start, or once it is cancelled, for its end.
    is_cancelled: bool = False
    server_id: str | None = None


@dataclass
class _Spoken:
    item_id: str
    due_at: float
    span_ms: tuple[float, float]  # Its place in all the audio that the server has been sent.
    server_id: str | None = None


class TurnLink(UpstreamLink):
    # Such a server takes no commit, and would answer before it knows what was said.
    finds_own_turns = False

    def __init__(self, endpoint: UpstreamEndpoint) -> None:
        super().__init__(endpoint)
        self.items, self.media = ServerItems(), RecentMedia()
        self.response: Response | None = None
        self.prompt: Prompt | None = None  # It waits until the server is free for it.
        self._spoken: deque[_Spoken] = deque()  # Commits that await their id, or their transcript.
        self._turn_start = 0
        self.sent_ms = 0.0  # Only a link whose server finds its own turns needs to count this.
        self._last_error = ""

    @abstractmethod
    def speak(self, pcm: bytes) -> None:
        """Append a whole turn of the user's, and commit it."""

    @abstractmethod
    def respond(self, prompt: Prompt) -> None:
        """Ask for a response, with the event id `RESPOND`."""

    def take_event(self, event: ServerEvent, now: float) -> None:
        """What is particular to a server."""

    async def request(self, request: Request, now: float) -> None:
        match request:
            case Unit():
                self.media.add(request)
                self.answer(Done(request.index, worker_s=0))
            case Cue(kind="started"):
                self.send_best_effort(*self.items.additions(request.history))
            case Cue(kind="committed") if request.item_id in self.items.ids:
                self.answer(Transcript(request.item_id, ""))  # After a failover, it has the turn as text.
            case Cue(kind="committed"):
                self._turn_start, from_ms = request.start, self.sent_ms
                self.speak(self.media.audio(request))
                self._spoken.append(_Spoken(request.item_id, now + CONFIRM_S, (from_ms, self.sent_ms)))
            case Prompt():
                self.prompt = await self.with_camera(request)
            case Stop():
                self.prompt = None
                self.cancel(now)
        self._ask_if_free(now)

    async def with_camera(self, prompt: Prompt) -> Prompt:
        """The camera's images are an item of their own, which the next prompt deletes."""
        last = prompt.history[-1] if prompt.history else None
        if not last or last.role != "user" or last.images:
            return prompt
        seen = self.media.seen(self._turn_start if last.spoken else None)
        shown = await asyncio.to_thread(with_images, Turn("", "user"), seen) if seen else None
        return replace(prompt, history=(*prompt.history, shown)) if shown else prompt

    def cancel(self, now: float) -> None:
        if (response := self.response) and not response.is_cancelled:
            response.is_cancelled, response.due_at = True, now + CONFIRM_S
            self.send_best_effort({"type": "response.cancel"})

    def send_best_effort(self, *messages: Message) -> None:
        """Not every server has these events. An error names the kind of event that caused it."""
        self.send_upstream(*(message | {"event_id": message["type"]} for message in messages))

    def on_message(self, message: str | bytes, now: float) -> None:
        event = decode_event(message)
        self.take_event(event, now)
        if event.type == "input_audio_buffer.speech_stopped" and event.item_id and event.audio_end_ms:
            self._found_turn(event.item_id, event.audio_end_ms)
        elif event.type == "input_audio_buffer.committed":
            self._confirmed(event.item_id, None)
        elif event.type.endswith(("input_audio_transcription.completed", "input_audio_transcription.failed")):
            self._confirmed(event.item_id, event.transcript or "")
        elif event.type == "error" and self.opened.is_set():
            self._error(event.problem)
        elif self.response:
            self._take_response(self.response, event)
        self._ask_if_free(now)

    @property
    def due_at(self) -> float:
        return min(
            self.response.due_at if self.response else math.inf,
            self._spoken[0].due_at if self._spoken else math.inf,
        )

    def expire(self, now: float) -> None:
        if self._spoken and now >= self._spoken[0].due_at:
            self.answer(Transcript(self._spoken.popleft().item_id, ""))
        elif self._last_error:
            self._fail_response("upstream_refused", self._last_error)
        else:
            self._fail_response("upstream_timeout", f"the model server began no reply in {CONFIRM_S} s")
        self._ask_if_free(now)

    def emit(self, output: Output) -> None:
        self.answer(output)

    def _ask_if_free(self, now: float) -> None:
        is_awaited = any(self.finds_own_turns or not each.server_id for each in self._spoken)
        if (prompt := self.prompt) and not (self.response or is_awaited):
            self.prompt, self._last_error = None, ""
            self.response = Response(prompt.epoch, prompt.item_id, now + CONFIRM_S)
            self.respond(prompt)

    def _found_turn(self, server_id: str, end_ms: float) -> None:
        """The server may skip one of our turns, or join or split some, so they are matched by time."""
        for spoken in list(self._spoken):
            if spoken.span_ms[0] < end_ms <= spoken.span_ms[1]:
                spoken.server_id = server_id
            elif spoken.span_ms[1] < end_ms and spoken.server_id in (None, server_id):
                self._spoken.remove(spoken)
                self.items.ids.pop(spoken.item_id, None)
                self.answer(Transcript(spoken.item_id, ""))

    def _confirmed(self, server_id: str | None, transcript: str | None) -> None:
        ids = (server_id,) if self.finds_own_turns else (server_id, None)
        spoken = next((each for each in self._spoken if each.server_id in ids), None)
        if spoken and server_id:
            spoken.server_id = self.items.ids[spoken.item_id] = server_id
        if spoken and (transcript is not None or "transcription" not in self.capabilities.features):
            self._spoken.remove(spoken)
        item_id = next((ours for ours, theirs in self.items.ids.items() if theirs == server_id), None)
        if item_id and transcript is not None:
            self.answer(Transcript(item_id, transcript))

    def _take_response(self, response: Response, event: ServerEvent) -> None:
        match event.type:
            case "response.created":
                response.server_id = response.server_id or event.response.id
                response.due_at = response.due_at if response.is_cancelled else math.inf
            case "response.done" if response.server_id not in (None, event.response.id):
                pass  # vLLM-Omni wraps each tool call in a response of its own, within the one asked for.
            case "response.output_audio.delta" | "response.output_audio_transcript.delta":
                if event.item_id:
                    self.items.ids.setdefault(response.item_id, event.item_id)
                is_audio = event.type.endswith("audio.delta")
                self.emit(
                    Output(response.epoch, event.pcm, event.sample_rate_hz)
                    if is_audio
                    else Output(response.epoch, text=event.delta)
                )
            case "response.output_item.done" if (
                event.item.type == "function_call" and not response.is_cancelled
            ):
                self.emit(Output(response.epoch, tool_calls=(self.items.calls.add(event.item),)))
            case "response.done" if event.response.status == "failed":
                self._fail_response(
                    "upstream_refused", f"the model server's reply failed: {event.response.status_details}"
                )
            case "response.done":
                usage, self.response = event.response.usage, None
                counts = {name: count for name, count in asdict(usage).items() if count} if usage else {}
                self.emit(Output(response.epoch, end_of_turn=True, metadata={"usage": counts}))

    def _error(self, error: ServerError) -> None:
        message = f"the model server said {error.code}: {error.message}"
        if error.event_id == RESPOND or (error.code == "internal_error" and self.response):
            self._fail_response("upstream_refused", message)
        elif error.event_id == "input_audio_buffer.commit" and self._spoken:  # It was too short to be a turn.
            self.answer(Transcript(self._spoken.pop().item_id, ""))
        elif error.event_id not in (
            "response.cancel",
            "conversation.item.delete",
            "conversation.item.truncate",
        ):
            self._last_error = message
            self.answer(Output(0, warning=f"Something was left out, because {message}"))

    def _fail_response(self, code: str, message: str) -> None:
        response, self.response = self.response, None
        if response:
            self.failed(code, message, response.epoch)
