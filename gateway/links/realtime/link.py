"""Turns and replies on a server that keeps the conversation. The gateway decides when each happens."""

import asyncio
import math
from abc import abstractmethod
from collections import deque
from dataclasses import dataclass

from msgspec.structs import replace

from duplex.contract import Cue, Done, Output, Prompt, Request, Stop, Transcript, Turn, Unit
from duplex.input.recent_media import RecentMedia
from gateway.links.realtime.items import ServerItems
from gateway.links.websocket.upstream import Message, UpstreamEndpoint, UpstreamLink
from gateway.prompts.turn_images import with_images
from gateway.protocols.server_events import ServerError, ServerEvent, ServerResponse, decode_event

# For a server to confirm a commit, to transcribe it, to start a response, or to end one that is cancelled.
CONFIRM_S = 10
# A server that finds turns itself may also answer them. At first, it is given this long to show that.
OWN_REPLY_S = 0.5
MAX_HELD_OUTPUTS = 5000
UNASKED = "unasked"  # In place of the item id of a response that the server has started by itself.
RESPOND = "respond"  # The event id of a request for a response.


@dataclass
class Response:
    epoch: int
    item_id: str
    due_at: float  # For its start, or once it is cancelled, for its end.
    is_cancelled: bool = False
    server_id: str | None = None
    in_conversation: bool = True


@dataclass
class _Spoken:
    item_id: str
    due_at: float
    span_ms: tuple[float, float]  # Its place in all the audio that the server has been sent.
    server_id: str | None = None


class TurnLink(UpstreamLink):
    # Such a server takes no commit, and would answer before it knows what was said.
    finds_own_turns = False
    output_rate: int | None = None  # If not, each event states its own.

    def __init__(self, endpoint: UpstreamEndpoint) -> None:
        super().__init__(endpoint)
        self.items, self.media = ServerItems(), RecentMedia()
        self.response: Response | None = None
        self.prompt: Prompt | None = None  # It waits until the server is free for it.
        self._spoken: deque[_Spoken] = deque()  # Commits that await their id, or their transcript.
        self._turn_start = 0
        self.sent_ms = 0.0  # Only a link whose server finds its own turns needs to count this.
        self._last_error = ""
        self._answers_itself: bool | None = None
        self._own_reply_due_at = 0.0
        self._unasked: list[Output] = []  # Held until the session asks for a reply to that turn.
        self._has_unnamed_turn = False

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
                self._drop_unasked(now)
                if self._answers_itself:  # It will not wait for the camera's images.
                    shown = await self.with_camera(Prompt((Turn("", "user", spoken=True),)))
                    self.send_best_effort(*self.items.additions(shown.history[1:]))
                self.speak(self.media.audio(request))
                self._spoken.append(_Spoken(request.item_id, now + CONFIRM_S, (from_ms, self.sent_ms)))
            case Prompt():
                self.prompt = await self.with_camera(request)
            case Stop():
                self.prompt = None
                self._drop_unasked(now)
                self.cancel(now)
        self._ask_if_free(now)

    async def with_camera(self, prompt: Prompt) -> Prompt:
        """The camera's images are an item of their own, which the next prompt deletes."""
        last = prompt.history[-1] if prompt.history else None
        if not last or last.role != "user" or last.images or not self.capabilities.pictures:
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
        if event.type == "input_audio_buffer.speech_stopped":
            self._has_unnamed_turn = not (event.item_id and event.audio_end_ms)
            if event.item_id and event.audio_end_ms:
                self._found_turn(event.item_id, event.audio_end_ms)
        elif event.type == "input_audio_buffer.committed":
            if self.finds_own_turns and self._answers_itself is not False:
                self._own_reply_due_at = math.inf  # Until the transcript has come.
            self._confirmed(event.item_id, None)
        elif event.type == "response.created" and self.finds_own_turns and not self.response:
            self._answers_itself, self._own_reply_due_at, self._unasked = True, 0, []
            self.response = Response(-1, UNASKED, math.inf, server_id=event.response.id)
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
            self._own_reply_due_at or math.inf,
        )

    def expire(self, now: float) -> None:
        if 0 < self._own_reply_due_at <= now:
            self._own_reply_due_at, self._answers_itself = 0, False
        elif self._spoken and now >= self._spoken[0].due_at:
            self.answer(Transcript(self._spoken.popleft().item_id, ""))
        elif self._last_error:
            self._fail_response("upstream_refused", self._last_error)
        else:
            self._fail_response("upstream_timeout", f"the model server began no reply in {CONFIRM_S} s")
        self._ask_if_free(now)

    def emit(self, output: Output) -> None:
        self.answer(output)

    def _emit(self, response: Response, output: Output) -> None:
        if response.item_id != UNASKED:
            self.emit(output)
        elif not response.is_cancelled and len(self._unasked) < MAX_HELD_OUTPUTS:
            self._unasked.append(output)

    def _drop_unasked(self, now: float) -> None:
        self._unasked = []
        if self.response and self.response.item_id == UNASKED:
            self.cancel(now)

    def _adopt(self, prompt: Prompt, now: float) -> None:
        """The server's own response is the reply, if the prompt asks only for an answer to that turn."""
        response = self.response if self.response and self.response.item_id == UNASKED else None
        if not (self._unasked or (response and not response.is_cancelled)):
            return
        last = next((turn for turn in reversed(prompt.history) if turn.id), None)
        if not (last and last.spoken and last.role == "user" and prompt.in_conversation and prompt.speaks):
            self._drop_unasked(now)
            return
        self.items.rename(UNASKED, prompt.item_id)
        self.answer(*(replace(output, epoch=prompt.epoch) for output in self._unasked))
        self.prompt, self._unasked = None, []
        if response:
            response.epoch, response.item_id = prompt.epoch, prompt.item_id

    def _ask_if_free(self, now: float) -> None:
        is_awaited = any(self.finds_own_turns or not each.server_id for each in self._spoken)
        if self._own_reply_due_at == math.inf and not is_awaited:
            self._own_reply_due_at = now + (CONFIRM_S if self._answers_itself else OWN_REPLY_S)
        if self.prompt:
            self._adopt(self.prompt, now)
        if (prompt := self.prompt) and not (self.response or is_awaited or self._own_reply_due_at):
            self.prompt, self._last_error = None, ""
            self.response = Response(
                prompt.epoch, prompt.item_id, now + CONFIRM_S, in_conversation=prompt.in_conversation
            )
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
        ids = (server_id,) if self.finds_own_turns and not self._has_unnamed_turn else (server_id, None)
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
                output = Output(response.epoch, text=event.delta)
                if event.type.endswith("audio.delta"):
                    output = Output(response.epoch, event.pcm, self.output_rate or event.sample_rate_hz)
                if event.item_id and response.in_conversation:
                    self.items.add_part(response.item_id, event.item_id, 500 * len(output.pcm) / output.rate)
                self._emit(response, output)
            case "response.output_item.done" if (
                event.item.type == "function_call" and not response.is_cancelled
            ):
                self._emit(response, Output(response.epoch, tool_calls=(self.items.calls.add(event.item),)))
            case "response.done":
                self._end_response(response, event.response)

    def _end_response(self, response: Response, ended: ServerResponse) -> None:
        counted = Output(response.epoch, metadata={"usage": ended.usage.counts if ended.usage else {}})
        is_truncated = ended.status == "incomplete" and "max_output_tokens" in str(ended.status_details)
        if ended.status in (None, "completed") or is_truncated or response.is_cancelled:
            self.response = None
            self._emit(response, replace(counted, end_of_turn=True, truncated=is_truncated))
        else:
            self._emit(response, counted)
            self._fail_response(
                "upstream_refused", f"the model server's reply was {ended.status}: {ended.status_details}"
            )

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
        if response and response.item_id == UNASKED:
            self._unasked = []  # The prompt will ask again.
        elif response:
            self.failed(code, message, response.epoch)
