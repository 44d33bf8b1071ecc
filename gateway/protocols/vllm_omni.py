"""The shapes of vLLM-Omni duplex client events, where they differ from OpenAI's."""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from duplex_codecs.pcm import Encoding
from gateway.protocols import openai
from gateway.protocols.openai import Wire

FormatName = Literal["pcm16", "pcm", "audio/pcm", "pcm_s16le", "pcm_f32le", "g711_ulaw", "g711_alaw", "wav"]
ENCODINGS: dict[str, Encoding] = {"pcm_f32le": "float32", "g711_ulaw": "ulaw", "g711_alaw": "alaw"}


class Format(Struct):
    type: FormatName = "pcm16"
    rate: openai.Rate | None = None


class Side(Struct):
    format: FormatName | Format | None = None
    sample_rate_hz: openai.Rate | None = None
    turn_detection: openai.TurnDetection | UnsetType | None = UNSET


class Sides(Struct):
    input: Side | None = None
    output: Side | None = None


class ExtraBody(Struct):
    auto_response: bool | None = None


class SessionFields(Struct):
    model: openai.Name | None = None
    modalities: openai.Modalities | None = None
    output_modalities: openai.Modalities | None = None
    instructions: openai.Text | UnsetType | None = UNSET
    voice: openai.Name | UnsetType | None = UNSET
    speed: openai.Speed | UnsetType | None = UNSET
    temperature: openai.Temperature | UnsetType | None = UNSET
    max_output_tokens: openai.MaxTokens | UnsetType = UNSET
    ref_audio: str | UnsetType | None = UNSET
    input_audio_format: FormatName | Format | None = None
    output_audio_format: FormatName | Format | None = None
    sample_rate_hz: openai.Rate | None = None
    audio: Sides | None = None
    turn_detection: openai.TurnDetection | UnsetType | None = UNSET
    extra_body: ExtraBody | None = None
    gateway: openai.GatewayOptions | None = None
    initial_user_text: Any = None
    tools: Annotated[list[openai.Tool], Meta(max_length=openai.MAX_TOOLS)] | UnsetType | None = UNSET


class Append(Wire, tag="input_audio_buffer.append"):
    audio: bytes = b""
    format: FormatName | Format | None = None
    sample_rate_hz: openai.Rate | None = None
    video_frames: Annotated[list[str], Meta(max_length=2)] | None = None
    max_slice_nums: Literal[1] | None = None
    force_listen: bool | None = None
    force_barge_in: bool | None = None


class Commit(Wire, tag="input_audio_buffer.commit"):
    final: bool = True
    response_create: bool | None = None
    create_response: bool | None = None


class BargeIn(Wire, tag="barge_in"):
    pass


class InputCancel(Wire, tag="input.cancel"):
    pass


class TurnSignal(Wire, tag="turn.signal"):
    event: str = ""


class TextAppend(Wire, tag="input.text.append"):
    pass


Event = openai.Shared | Append | Commit | BargeIn | InputCancel | TurnSignal | TextAppend
