"""The shapes of Gemini Live's client messages."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Annotated, Any, TypeVar

import msgspec
import pybase64
from msgspec import Meta, Struct, field

from duplex.config import UnitReports
from duplex.errors import CallError
from gateway.protocols.openai import MAX_TOOLS, Name, Temperature, Text, Whole

T = TypeVar("T")

# Below these keys are the app's own names, which must stay as they are.
_APP_DATA = frozenset({"parameters", "parameters_json_schema", "args", "response"})


class Blob(Struct):
    data: str = ""
    mime_type: Name = ""

    @property
    def content(self) -> bytes:
        """Clients write either alphabet of base64, and some leave the padding off."""
        text = self.data.replace("-", "+").replace("_", "/") + "=" * (-len(self.data) % 4)
        try:
            return pybase64.b64decode(text, validate=True)
        except ValueError as error:
            raise CallError("invalid_base64", "the data is not valid base64") from error


class FunctionCall(Struct):
    name: Name = ""
    id: Name | None = None
    args: dict[str, Any] | None = None


class FunctionResponse(Struct):
    name: Name = ""
    id: Name | None = None
    response: Any = None
    scheduling: Name | None = None


class Part(Struct):
    text: Text | None = None
    inline_data: Blob | None = None
    function_call: FunctionCall | None = None
    function_response: FunctionResponse | None = None


class Content(Struct):
    role: Name | None = None
    parts: Annotated[list[Part], Meta(max_length=64)] = []


class PrebuiltVoice(Struct):
    voice_name: Name | None = None


class VoiceConfig(Struct):
    prebuilt_voice_config: PrebuiltVoice = field(default_factory=PrebuiltVoice)


class SpeechConfig(Struct):
    voice_config: VoiceConfig = field(default_factory=VoiceConfig)
    language_code: Name | None = None


class GenerationConfig(Struct):
    response_modalities: list[Name] = []
    speech_config: SpeechConfig = field(default_factory=SpeechConfig)
    temperature: Temperature | None = None
    max_output_tokens: Annotated[int, Meta(ge=1, le=100_000)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1e9)] | None = None
    top_k: Annotated[float, Meta(ge=-1, le=1e9)] | None = None
    seed: Whole | None = None


class FunctionDeclaration(Struct):
    name: Annotated[str, Meta(min_length=1, max_length=512)]
    description: Text = ""
    parameters: dict[str, Any] | None = None
    parameters_json_schema: dict[str, Any] | None = None
    behavior: Name | None = None


class Tool(Struct):
    function_declarations: Annotated[list[FunctionDeclaration], Meta(max_length=MAX_TOOLS)] | None = None


class ActivityDetection(Struct):
    disabled: bool = False
    prefix_padding_ms: Annotated[int, Meta(ge=0, le=2000)] | None = None
    silence_duration_ms: Annotated[int, Meta(ge=0, le=10_000)] | None = None
    end_of_speech_sensitivity: Name | None = None


class RealtimeInputConfig(Struct):
    automatic_activity_detection: ActivityDetection = field(default_factory=ActivityDetection)
    activity_handling: Name | None = None


class SessionResumption(Struct):
    handle: str | None = None


class HistoryConfig(Struct):
    initial_history_in_client_content: bool = False


class GatewayOptions(Struct):
    unit_reports: UnitReports = "none"


class Setup(Struct):
    model: Name = ""
    generation_config: GenerationConfig = field(default_factory=GenerationConfig)
    system_instruction: Content | Text | None = None
    tools: Annotated[list[Tool], Meta(max_length=MAX_TOOLS)] = []
    realtime_input_config: RealtimeInputConfig = field(default_factory=RealtimeInputConfig)
    input_audio_transcription: dict[str, Any] | None = None
    output_audio_transcription: dict[str, Any] | None = None
    session_resumption: SessionResumption | None = None
    history_config: HistoryConfig = field(default_factory=HistoryConfig)
    gateway: GatewayOptions | None = None


class RealtimeInput(Struct):
    audio: Blob | None = None
    video: Blob | None = None
    media_chunks: Annotated[list[Blob], Meta(max_length=64)] = []
    text: Text | None = None
    activity_start: dict[str, Any] | None = None
    activity_end: dict[str, Any] | None = None
    audio_stream_end: bool = False


class ClientContent(Struct):
    turns: Annotated[list[Content], Meta(max_length=200)] = []
    turn_complete: bool = False


class ToolResponse(Struct):
    function_responses: Annotated[list[FunctionResponse], Meta(max_length=MAX_TOOLS)] = []


class ClientMessage(Struct):
    setup: Setup | None = None
    realtime_input: RealtimeInput | None = None
    client_content: ClientContent | None = None
    tool_response: ToolResponse | None = None
    gateway_close: dict[str, Any] | None = None


def parse(message: dict[str, Any]) -> ClientMessage:
    return convert(message, ClientMessage)


def convert(fields: Any, kind: type[T]) -> T:
    try:
        return msgspec.convert(_normalised(fields), kind, strict=False)
    except msgspec.ValidationError as error:
        raise CallError("invalid_value", str(error).replace("$.", "")) from error


def unread_keys(fields: dict[str, Any], read: Struct) -> Iterator[str]:
    """The keys of `fields`, at any depth, that have no place in the struct which was made from them."""
    for key, value in _normalised(fields).items():
        if key not in read.__struct_fields__:
            yield key
        elif isinstance(inner := getattr(read, key), Struct):
            yield from unread_keys(value, inner)


def _normalised(value: Any) -> Any:
    """With every key in snake case, because clients mix both styles at every depth, and without nulls."""
    if isinstance(value, list):
        return list(map(_normalised, value))
    if not isinstance(value, dict):
        return value
    named = ((snake_case(key[:64]), each) for key, each in value.items() if each is not None)
    return {key: each if key in _APP_DATA else _normalised(each) for key, each in named}


@lru_cache(256)
def snake_case(key: str) -> str:
    return re.sub("[A-Z]", lambda capital: f"_{capital[0].lower()}", key)
