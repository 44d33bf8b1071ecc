"""How a client opens a call and sends a script, in each dialect."""

from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

from duplex import Capabilities, Slicer
from duplex.contract import TOOL_MODES
from duplex.timeline import RATE
from duplex_codecs import EncodedPicture, pcm
from duplex_codecs.resample import LiveResampler, resample
from gateway.base.settings import DialectName
from gateway.calls.images import render
from gateway.client.script import AudioStep, ControlStep, FrameStep, Step
from gateway.protocols.inline import data_url
from gateway.protocols.openai import DETECTION_FIELDS

Message = dict[str, Any]

_TIMINGS: Message = {"gateway": {"unit_reports": "timings"}}


class OpenAIClientDialect:
    query: ClassVar[dict[str, str]] = {}
    headers: ClassVar[dict[str, str]] = {}
    # The events after which the opening is sent, and after which media may be.
    greeting: str | None = "session.created"
    ready = "session.updated"
    path = "/v1/realtime"
    sends_units = False
    reply_format = pcm.AudioFormat("pcm16", RATE)

    def __init__(self, reference_audio: bytes | None = None) -> None:
        self._reference = reference_audio

    def opening(self) -> Message:
        side = {"format": {"type": "audio/pcm", "rate": RATE}}
        session = {"type": "realtime", "audio": {"input": side, "output": side}}
        return {"type": "session.update", "session": session | self._extensions()}

    def script(self, steps: Iterable[Step]) -> Iterator[tuple[Step, list[Message]]]:
        """Each step, with what is sent at its time."""
        return ((step, self.messages(step)) for step in steps)

    def messages(self, step: Step) -> list[Message]:
        if isinstance(step, AudioStep):
            return [{"type": "input_audio_buffer.append", "audio": step.pcm}]
        if isinstance(step, FrameStep):
            pair = {"composite": step.composite} if step.composite else {}
            return [
                {
                    "type": "input_video_frame.append",
                    "image": step.image,
                    **pair,
                    "timestamp_ms": step.at * 1000 / RATE,
                }
            ]
        match step.kind:
            case "commit":
                answer = [{"type": "response.create"}] if step.fields["answered"] else []
                return [{"type": "input_audio_buffer.commit"}, *answer]
            case "clear":
                return [{"type": "input_audio_buffer.clear"}]
            case "respond" if "say" in step.fields:
                audio = resample(step.fields["audio"], step.fields["rate"], self.reply_format.rate)
                said = {"say": step.fields["say"], "audio": pcm.encode(audio, self.reply_format.encoding)}
                return [{"type": "response.create", "response": {"gateway": said}}]
            case "respond" if step.fields.get("in_conversation", True):
                return [{"type": "response.create"}]
            case "interrupt":
                return [{"type": "output_audio_buffer.clear"}]  # Unlike a cancel, no error if nothing plays.
            case "item":
                return [{"type": "conversation.item.create", "item": _item(step.fields)}]
            case "configure":
                return [{"type": "session.update", "session": self._changes(step.fields)}]
        return []

    def farewell(self) -> Message:
        return {"type": "session.close", "reason": "load_test"}

    def understood(self, message: Message) -> Message:
        """A server's message as the OpenAI event that means the same."""
        return message

    def _extensions(self) -> Message:
        voice = {"reference_audio": pcm.to_wav(self._reference, RATE)} if self._reference else {}
        return {"gateway": _TIMINGS["gateway"] | voice}

    def _changes(self, fields: Message) -> Message:
        session = {"instructions": fields["instructions"]} if fields.get("instructions") else {}
        if fields.get("tools") is not None:
            session["tools"] = [{"type": "function", **tool} for tool in fields["tools"]]
        if choice := fields.get("tool_choice"):
            is_mode = choice in TOOL_MODES
            session["tool_choice"] = choice if is_mode else {"type": "function", "name": choice}
        if "speaks" in fields:
            session["output_modalities"] = ["audio" if fields["speaks"] else "text"]
        if not isinstance(detection := fields.get("turn_detection", "auto"), str):
            named = detection and {DETECTION_FIELDS[name]: value for name, value in detection.items()}
            kind = "semantic_vad" if named and named.get("eagerness") else "server_vad"
            session |= self._detecting(named and {"type": kind, **named})
        return session

    def _detecting(self, detection: Message | None) -> Message:
        return {"audio": {"input": {"turn_detection": detection}}}


class BetaClientDialect(OpenAIClientDialect):
    headers: ClassVar[dict[str, str]] = {"OpenAI-Beta": "realtime=v1"}
    reply_format = pcm.AudioFormat("pcm16", 24_000)

    def opening(self) -> Message:
        return {"type": "session.update", "session": self._extensions()}

    def script(self, steps: Iterable[Step]) -> Iterator[tuple[Step, list[Message]]]:
        resampler = LiveResampler(RATE, 24_000)
        for step in steps:
            yield (
                step,
                self.messages(
                    step._replace(pcm=resampler.feed(step.pcm)) if isinstance(step, AudioStep) else step
                ),
            )

    def _detecting(self, detection: Message | None) -> Message:
        return {"turn_detection": detection}


class _UnitClientDialect(OpenAIClientDialect):
    """These servers take no camera stream, so the client tiles. Their models choose their own turns."""

    sends_units = True
    reply_format = pcm.AudioFormat("pcm16", 24_000)

    def script(self, steps: Iterable[Step]) -> Iterator[tuple[Step, list[Message]]]:
        slicer, force_listen = Slicer(), False
        for step in steps:
            messages = []
            if isinstance(step, FrameStep):
                composite = step.composite and EncodedPicture(step.composite)
                slicer.add_frame(EncodedPicture(step.image), step.at, composite)
            elif isinstance(step, ControlStep):
                force_listen |= step.kind == "interrupt"
            else:
                for chosen in slicer.add_audio(step.pcm):
                    unit, _ = render(chosen, Capabilities().image_budget)
                    extras = {"video_frames": unit.images, "force_listen": force_listen}
                    messages.append(
                        self._append(unit.pcm, {name: value for name, value in extras.items() if value})
                    )
                    force_listen = False
            yield step, messages

    def _append(self, audio: bytes, extras: Message) -> Message:
        return {"type": "input_audio_buffer.append", "audio": audio, **extras}


class VllmOmniClientDialect(_UnitClientDialect):
    query: ClassVar[dict[str, str]] = {"duplex": "1", "autostart": "0"}
    greeting = None
    ready = "session.created"

    def opening(self) -> Message:
        session: Message = {"sample_rate_hz": RATE, "extra_body": {"auto_response": True}, **_TIMINGS}
        if self._reference:
            session["ref_audio"] = data_url("audio/wav", pcm.to_wav(self._reference, RATE))
        return {"type": "session.update", "session": session}


class MiniCpmClientDialect(_UnitClientDialect):
    query: ClassVar[dict[str, str]] = {"mode": "video"}
    greeting = "session.queue_done"
    ready = "session.created"
    reply_format = pcm.AudioFormat("float32", 24_000)

    def opening(self) -> Message:
        voice = (
            {"voice": {"ref_audio_base64": pcm.encode(self._reference, "float32")}} if self._reference else {}
        )
        return {"type": "session.init", "payload": voice}

    def _append(self, audio: bytes, extras: Message) -> Message:
        return {"type": "input.append", "input": {"audio": pcm.encode(audio, "float32"), **extras}}


class GeminiClientDialect(OpenAIClientDialect):
    """A setup cannot be changed, so of a recording's events only typed text and interruptions are kept."""

    path = "/ws/google.ai.generativelanguage.v1beta.GenerativeService.BidiGenerateContent"
    greeting = None
    reply_format = pcm.AudioFormat("pcm16", 24_000)

    def opening(self) -> Message:
        return {"setup": {"outputAudioTranscription": {}, **_TIMINGS}}

    def farewell(self) -> Message:
        return {"gatewayClose": {}}

    def messages(self, step: Step) -> list[Message]:
        match step:
            case AudioStep():
                return [{"realtimeInput": {"audio": {"mimeType": "audio/pcm;rate=16000", "data": step.pcm}}}]
            case FrameStep():
                return [{"realtimeInput": {"video": {"mimeType": "image/jpeg", "data": step.image}}}]
            case ControlStep(kind="item", fields={"role": "user", "text": text}) if text:
                return [{"realtimeInput": {"text": text}}]
            case ControlStep(kind="interrupt"):
                return [{"realtimeInput": {"activityStart": {}}}]
        return []

    def understood(self, message: Message) -> Message:
        match message.get("serverContent", message):
            case {"gatewayEvent": dict(event)}:
                return event
            case {"setupComplete": _}:
                return {"type": "session.updated"}
            case {"modelTurn": {"parts": [{"inlineData": {"data": audio}}]}}:
                return {"type": "response.output_audio.delta", "delta": audio}
            case {"outputTranscription": {"text": text}}:
                return {"type": "response.output_audio_transcript.delta", "delta": text}
            case {"interrupted": True}:
                return {"type": "response.done", "response": {"status": "cancelled"}}
            case {"generationComplete": True}:
                return {"type": "response.done", "response": {"status": "completed"}}
        return {"type": "other"}


class LiveClientDialect(OpenAIClientDialect):
    """Live has no commits and no cancel, so of a recording's events only typed text is kept."""

    path = "/v1/live/sessions"
    greeting = None
    ready = "session.started"

    def opening(self) -> Message:
        audio = {"format": {"type": "audio/pcm", "rate": RATE}}
        return {"type": "session.start", "session": {"model": "default", "audio": audio, **_TIMINGS}}

    def messages(self, step: Step) -> list[Message]:
        match step:
            case AudioStep():
                return [{"type": "session.input_audio.append", "audio": step.pcm}]
            case ControlStep(kind="item", fields={"role": "user", "text": text}) if text:
                item = {"type": "response.item.create", "item": _item(step.fields)}
                return [item, {"type": "response.create"}]
        return super().messages(step) if isinstance(step, FrameStep) else []

    def understood(self, message: Message) -> Message:
        match message:
            case {"type": "session.output_audio.delta"}:
                return message | {
                    "type": "response.output_audio.delta" if "response_id" in message else "silence"
                }
            case {"type": "session.output_transcript.delta"}:
                return message | {"type": "response.output_audio_transcript.delta"}
            case {"type": "session.closed", "reason": "close_requested"}:
                return message | {"reason": "client_closed"}
        return message


CLIENT_DIALECTS: dict[DialectName, type[OpenAIClientDialect]] = {
    "openai": OpenAIClientDialect,
    "openai-beta": BetaClientDialect,
    "openai-live": LiveClientDialect,
    "vllm-omni": VllmOmniClientDialect,
    "minicpm": MiniCpmClientDialect,
    "gemini": GeminiClientDialect,
}


def _item(fields: Message) -> Message:
    kind = "output_text" if fields["role"] == "assistant" else "input_text"
    content = [{"type": kind, "text": fields["text"]}] if fields["text"] else []
    content += [
        {"type": "input_image", "image_url": data_url("image/jpeg", image)} for image in fields["images"]
    ]
    return {"type": "message", "role": fields["role"], "content": content}
