"""vLLM-Omni with MiniCPM-o, which takes a second at a time and chooses when to speak."""

from duplex.contract import CHARACTERS_PER_TOKEN, Open, Unit
from duplex.timeline import RATE
from duplex_codecs.pcm import to_wav
from gateway.links.vllm_omni import wire
from gateway.links.websocket.unit_link import TrackedLink
from gateway.links.websocket.unit_tracker import SentUnit
from gateway.links.websocket.upstream import Message
from gateway.prompts.minicpm import MINICPM_INSTRUCTIONS, plain_word, sliding_window
from gateway.prompts.record import system_prompt
from gateway.protocols.inline import data_url
from gateway.protocols.server_events import ServerEvent, decode_event

REFERENCE_TOKENS_PER_S = 10
SAMPLE_BYTES = 2


class MiniCpmPluginLink(TrackedLink):
    _spoken_s = 0.0
    _speaker: SentUnit | None = None

    async def open(self, call: Open) -> None:
        persona, capabilities = call.persona, self.capabilities
        reference = persona.reference_audio or self.endpoint.options.reference_audio
        instructions = system_prompt(call, MINICPM_INSTRUCTIONS)
        # The server does not say how full its context is.
        reference_s = len(reference or b"") // (SAMPLE_BYTES * RATE)
        self._count_tokens(len(instructions) // CHARACTERS_PER_TOKEN + reference_s * REFERENCE_TOKENS_PER_S)
        optional = {
            "model": self.endpoint.served_model,
            "instructions": instructions,
            "ref_audio": reference and data_url("audio/wav", to_wav(reference, RATE)),
            "voice": persona.voice and plain_word(persona.voice, "the voice"),
            "speed": persona.speed,
            "temperature": persona.temperature,
            "max_output_tokens": persona.max_output_tokens,
        }
        window = sliding_window(capabilities.context_tokens if capabilities.sliding_window else None)
        self.send_upstream(wire.session_update({"auto_response": True, **window}, **optional))

    def appends(self, unit: Unit) -> list[Message]:
        self._count_tokens(self.capabilities.tokens_for(len(unit.images)))
        # One group of frames per unit: the server queues any more, and its video would lag without bound.
        frames = {"video_frames": unit.images} if unit.images else {}
        if not unit.force_listen:
            return [wire.append(unit.pcm, **frames)]
        # The flag marks every sample of its append, and a unit's last sample is left over for the next unit.
        first, rest = unit.pcm[:SAMPLE_BYTES], unit.pcm[SAMPLE_BYTES:]
        return [wire.append(first, force_listen=True), wire.append(rest, **frames)]

    def take_event(self, text: str | bytes, now: float) -> None:
        event = decode_event(text)
        match event.type:
            case "response.output_audio.delta":
                self._audio(event, now)
            case "response.output_audio_transcript.delta" | "response.output_text.delta":
                self._count_tokens(-(-len(event.delta) // CHARACTERS_PER_TOKEN))
                self.spoke(self._speaker if self._spoken_s else self.tracker.speaker(now), text=event.delta)
                self.settle()
            case "response.listen":
                self._end_response(event)
                self.tracker.answered(now, listened=True)
                self.settle()
            case "response.done":
                self._end_response(event)
                self.settle()
            case "session.created":
                if event.session.capabilities.supports_core_resumable_request:
                    self.send_upstream(wire.SPARE_SAMPLE)
                self.opened.set()
        wire.take_common(self, event)

    def _audio(self, event: ServerEvent, now: float) -> None:
        pcm = event.pcm
        self.settle()
        self._spoken_s += len(pcm) / SAMPLE_BYTES / event.sample_rate_hz
        self.tracker.listens_hidden = True
        self._speaker = self.tracker.speaker(now)
        self.spoke(self._speaker, pcm, event.sample_rate_hz)
        # Each piece is one unit's speech, however short it is.
        if self._speaker is self.tracker.oldest and self._speaker:
            self.tracker.answered(now, listened=False)

    def _end_response(self, event: ServerEvent) -> None:
        # The server stores only audio that was acknowledged.
        if event.response_id and self._spoken_s:
            played_ms = int(1000 * self._spoken_s)
            self.send_upstream(
                {"type": "playback.ack", "response_id": event.response_id, "played_ms": played_ms}
            )
        self._spoken_s = 0.0
        self.finished_speaking()
        if self.tracker.listens_hidden:
            self.tracker.reply_ended()

    def _count_tokens(self, tokens: int) -> None:
        self.context_tokens = (self.context_tokens or 0) + tokens
