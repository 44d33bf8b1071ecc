"""vLLM-Omni with a model that answers commits: Qwen3-Omni, JoyAI-VL or AURA."""

import msgspec
from msgspec.structs import replace

from duplex.abilities import history_room
from duplex.contract import Cue, Open, Output, Persona, Prompt, Request, Turn, Unit
from duplex.history import clipped, newest_notes
from duplex.input.turn_detector import MAX_TURN_SAMPLES
from duplex.timeline import RATE
from duplex_codecs.pictures import blank_jpeg
from gateway.links.realtime.link import CONFIRM_S, RESPOND, Response, TurnLink
from gateway.links.vllm_omni import wire
from gateway.links.websocket.upstream import Message, UpstreamEndpoint
from gateway.prompts.chat_history import CALL_BEGINS
from gateway.prompts.minicpm import plain_word
from gateway.prompts.record import system_prompt
from gateway.protocols.server_events import ServerEvent

APPEND_BYTES = 2 * 5 * RATE
# What a model says unasked is held until the call is quiet. Beyond this, the rest of it is left out.
MAX_HELD_BYTES = 4 << 20
JOYAI_TURNS = 7
WATCHING = -1  # In place of an epoch, for a response to the camera alone.


class QwenLink(TurnLink):
    _spoken_s = 0.0
    _persona = Persona()

    async def open(self, call: Open) -> None:
        self._persona = call.persona
        self.send_upstream(
            wire.session_update(
                self.extra_body(call), model=self.endpoint.served_model, **self.settings(call)
            )
        )
        self.send_best_effort(
            *self.items.additions(call.history if "text_input" in self.capabilities.features else ())
        )

    def extra_body(self, call: Open) -> Message:
        return {}

    def settings(self, call: Open) -> Message:
        persona = call.persona
        tools = [{"type": "function", **msgspec.to_builtins(tool)} for tool in persona.tools or ()]
        return {
            "instructions": persona.instructions,
            "temperature": persona.temperature,
            "max_output_tokens": persona.max_output_tokens,
            # The server refuses the choice "none".
            "tools": (tools if persona.tool_choice != "none" else [])
            if "tools" in self.capabilities.features
            else None,
        }

    def speak(self, pcm: bytes) -> None:
        self.send_upstream(
            *(self.append(pcm[at : at + APPEND_BYTES]) for at in range(0, len(pcm), APPEND_BYTES))
        )
        self.send_best_effort({"type": "input_audio_buffer.commit", "response_create": False})

    def append(self, pcm: bytes) -> Message:
        return wire.append(pcm)

    def respond(self, prompt: Prompt) -> None:
        self.prepare(prompt)
        self.send_upstream({"type": "response.create", "event_id": RESPOND})

    def prepare(self, prompt: Prompt) -> None:
        if prompt.persona != self._persona:
            self._persona, settings = prompt.persona, self.settings(Open(prompt.persona))
            self.send_best_effort(
                {"type": "session.update", "session": {k: v for k, v in settings.items() if v is not None}}
            )
        # The server gives no response unless the user has said something, so a greeting needs this.
        begins = (
            []
            if any(turn.role == "user" for turn in prompt.history)
            else [Turn("begins", "user", CALL_BEGINS)]
        )
        self.send_best_effort(*self.items.changes([*prompt.history, *begins], prompt.played_ms))

    def take_event(self, event: ServerEvent, now: float) -> None:
        if event.type == "response.output_audio.delta":
            self._spoken_s += len(event.delta) * 3 / 8 / event.sample_rate_hz
        elif event.type == "response.done" and self._spoken_s:
            # Until its audio is acknowledged, a response counts as active. A truncate corrects this later.
            played = {"response_id": event.response.id, "played_ms": int(1000 * self._spoken_s)}
            self.send_upstream({"type": "playback.ack", **played})
            self._spoken_s = 0
        wire.take_common(self, event, fails_on_error=not self.opened.is_set())
        if event.type == "session.created":
            self.opened.set()


class WatcherLink(QwenLink):
    """JoyAI and AURA also get each new image between turns, and may remark on it."""

    def __init__(self, endpoint: UpstreamEndpoint) -> None:
        super().__init__(endpoint)
        self._frames: list[bytes] = []
        self._user_speaks = False
        self._speech = b""  # It waits for its prompt, because JoyAI fails on two commits before a response.
        self._hears = True
        self._held: list[Output] = []

    def extra_body(self, call: Open) -> Message:
        # Without a language, AURA speaks Chinese.
        voice = call.persona.voice
        return {"tts_language": "Auto"} | ({"tts_speaker": plain_word(voice, "the voice")} if voice else {})

    def settings(self, call: Open) -> Message:
        reads = "text_input" in self.capabilities.features
        return super().settings(call) | ({} if reads else {"instructions": system_prompt(call, "") or None})

    async def request(self, request: Request, now: float) -> None:
        if isinstance(request, Unit) and request.base:
            self._frames = [request.base]
        elif isinstance(request, Cue):
            self._take_cue(request, now)
            return
        elif isinstance(request, Prompt) and request.note:
            held, self._held = self._held, []
            self.answer(
                *(replace(output, epoch=request.epoch) for output in held),
                Output(request.epoch, end_of_turn=True),
            )
            if server_id := self.items.ids.pop("remark", None):
                self.items.ids[request.item_id] = server_id
            return
        await super().request(request, now)
        is_free = not (self.response or self.prompt or self._user_speaks or self._speech or self._held)
        if isinstance(request, Unit) and request.base and is_free:
            self.response = Response(WATCHING, "remark", now + CONFIRM_S)
            self._commit()

    async def with_camera(self, prompt: Prompt) -> Prompt:
        return prompt

    def append(self, pcm: bytes) -> Message:
        # AURA refuses an append with no image.
        return wire.append(
            pcm, video_frames=self._frames if self.media.seen() else [blank_jpeg()], is_speech=bool(pcm)
        )

    def respond(self, prompt: Prompt) -> None:
        if "text_input" in self.capabilities.features:
            # JoyAI's plugin drops system items and old turns, so those go in the instructions.
            room, said = (
                history_room(self.capabilities),
                [turn for turn in prompt.history if turn.role != "system"],
            )
            dropped = (*newest_notes(prompt.history, room), *clipped(said[:-JOYAI_TURNS], room))
            told = system_prompt(Open(prompt.persona, dropped), "") or None
            self.prepare(replace(prompt, persona=replace(prompt.persona, instructions=told)))
        self._commit()

    def take_event(self, event: ServerEvent, now: float) -> None:
        super().take_event(event, now)
        if event.type == "session.created":
            self._hears = "audio" in event.session.capabilities.optional_input_modalities

    def emit(self, output: Output) -> None:
        if output.epoch != WATCHING:
            self.answer(output)
        elif output.has_content and sum(len(each.pcm) for each in self._held) < MAX_HELD_BYTES:
            self._held.append(output)
        elif output.end_of_turn and self._held:
            self.answer(Output(0, speak_up="a remark"))

    def _take_cue(self, cue: Cue, now: float) -> None:
        self._user_speaks = cue.kind != "committed"
        if self.response and self.response.epoch == WATCHING:
            self.cancel(now)
        if cue.kind == "committed" and self._hears:
            self._speech = (self._speech + self.media.audio(cue))[-2 * MAX_TURN_SAMPLES :]
        elif cue.kind == "committed":
            self.answer(Output(0, warning="This deployment of the model takes no speech, so type instead."))

    def _commit(self) -> None:
        pcm, self._speech = self._speech, b""
        self.send_upstream(
            *(self.append(pcm[at : at + APPEND_BYTES]) for at in range(0, len(pcm) or 1, APPEND_BYTES))
        )
        self.send_upstream(
            {"type": "input_audio_buffer.commit", "response_create": True, "event_id": RESPOND}
        )
