"""vLLM-Omni with PersonaPlex or Nemotron VoiceChat, which take and give 80 ms at a time."""

import msgspec

from duplex.contract import Open, Output, Prompt, Request
from duplex.timeline import RATE
from duplex_codecs import pcm as samples
from gateway.links.realtime.items import ServerCalls
from gateway.links.vllm_omni import wire
from gateway.links.websocket.frame_link import StreamingLink
from gateway.links.websocket.upstream import Message, UpstreamEndpoint
from gateway.prompts import personaplex
from gateway.prompts.record import system_prompt
from gateway.protocols.server_events import ServerEvent, decode_event

MAX_TOOLS = 5
NEMOTRON_INSTRUCTIONS = "You are a helpful voice assistant."


class _FrameLink(StreamingLink):
    def on_message(self, message: str | bytes, now: float) -> None:
        event = decode_event(message)
        if event.type == "response.output_audio.delta":
            self.spoke(now, event.pcm, event.sample_rate_hz)
        elif event.type == "response.output_audio_transcript.delta" and event.delta:
            self.spoke(now, text=event.delta)
        elif event.type == "session.created":
            self.opened.set()
        self.take_event(event)
        wire.take_common(self, event)

    def take_event(self, event: ServerEvent) -> None: ...


class PersonaPlexLink(_FrameLink):
    async def open(self, call: Open) -> None:
        prompts = {"instructions": personaplex.text_prompt(call), "voice": personaplex.voice_file(call)}
        formats = {"input_audio_format": "pcm_f32le", "sample_rate_hz": self.input_rate}
        self.send_upstream(
            wire.session_update(
                {"auto_response": True}, model=self.endpoint.served_model, **prompts, **formats
            )
        )

    def frame(self, pcm: bytes) -> Message:
        # The server would bring PCM16 down to 16 kHz.
        return wire.append(samples.encode(pcm, "float32"), format="pcm_f32le", sample_rate_hz=self.input_rate)


class NemotronLink(_FrameLink):
    input_rate = RATE

    def __init__(self, endpoint: UpstreamEndpoint) -> None:
        super().__init__(endpoint)
        self._calls = ServerCalls()
        self._seen: dict[
            str, str | None
        ] = {}  # By the session's id, the server's id of a call with no result.

    async def open(self, call: Open) -> None:
        tools = [{"type": "function", **msgspec.to_builtins(tool)} for tool in call.persona.tools or ()]
        if len(tools) > MAX_TOOLS:
            self.answer(Output(0, warning=f"This model takes only the first {MAX_TOOLS} tools."))
        self._seen = {turn.tool_call.id: None for turn in call.history if turn.tool_call}
        told = system_prompt(call, NEMOTRON_INSTRUCTIONS)
        self.send_upstream(
            wire.session_update(
                {"auto_response": True},
                model=self.endpoint.served_model,
                instructions=told,
                tools=tools[:MAX_TOOLS] or None,
            )
        )

    def frame(self, pcm: bytes) -> Message:
        return wire.append(pcm)

    async def request(self, request: Request, now: float) -> None:
        await super().request(request, now)
        if not isinstance(request, Prompt):
            return
        earlier, self._seen = self._seen, {}
        for turn, call in ((turn, turn.tool_call) for turn in request.history if turn.tool_call):
            if turn.role != "tool":
                made = None if call.id in earlier else self._calls.claim(call)
                self._seen[call.id] = made.call_id if made else earlier.get(call.id)
            elif call_id := self._seen.get(call.id):
                self._seen[call.id], item = (
                    None,
                    {"type": "function_call_output", "call_id": call_id, "output": turn.text},
                )
                self.send_upstream({"type": "conversation.item.create", "item": item})

    def take_event(self, event: ServerEvent) -> None:
        if event.type == "session.created":
            self.send_upstream(wire.SPARE_SAMPLE)
        elif event.type == "response.output_item.done" and event.item.type == "function_call":
            self.answer(Output(0, tool_calls=(self._calls.add(event.item),)))
