"""The shapes of OpenAI Realtime client events, and of the gateway's additions to them."""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from duplex.config import Eagerness, UnitReports
from duplex.effects import Problem

MAX_ID_LENGTH = 512
MAX_TEXT_LENGTH = 32_000
MAX_RESULT_LENGTH = 256_000
MAX_SET_SENTENCE, MAX_SET_AUDIO_S = 4000, 120
MAX_TOOLS = 128

Text = Annotated[str, Meta(max_length=MAX_TEXT_LENGTH)]
Name = Annotated[str, Meta(max_length=MAX_ID_LENGTH)]
Ms = Annotated[float, Meta(ge=0, le=1e12)]
Rate = Annotated[int, Meta(ge=8000, le=192_000)]
Speed = Annotated[float, Meta(ge=0.25, le=4)]
Temperature = Annotated[float, Meta(ge=0, le=2)]
MaxTokens = Annotated[int, Meta(ge=1, le=100_000)] | Literal["inf"] | None
Modalities = Annotated[list[Literal["audio", "text"]], Meta(min_length=1, max_length=2)]
Whole = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Sampling = Annotated[dict[Name, float | Whole | Name], Meta(max_length=32)]


class Wire(Struct, tag_field="type", kw_only=True):
    """A client's event. Each kind is tagged with its name on the wire."""

    event_id: str | None = None
    client_event_seq: Annotated[int, Meta(ge=0, le=2**53)] = 0  # An event that is sent again counts once.


class Format(Struct):
    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma", "audio/float32"] = "audio/pcm"
    rate: Rate | UnsetType | None = UNSET


class TurnDetection(Struct):
    type: Literal["server_vad", "semantic_vad"] = "server_vad"
    threshold: Annotated[float, Meta(ge=0, le=1)] | None = None
    prefix_padding_ms: Annotated[int, Meta(ge=0, le=2000)] | None = None
    silence_duration_ms: Annotated[int, Meta(ge=0, le=10_000)] | None = None
    min_speech_duration_ms: Annotated[int, Meta(ge=0, le=1000)] | None = None
    create_response: bool | None = None
    interrupt_response: bool | None = None
    idle_timeout_ms: Annotated[int, Meta(ge=0, le=3_600_000)] | None = None
    eagerness: Eagerness | Literal["auto"] | None = None


# What `TurnDetection` calls each field of `VoiceDetection`.
DETECTION_FIELDS = {
    "threshold": "threshold",
    "prefix_ms": "prefix_padding_ms",
    "silence_ms": "silence_duration_ms",
    "min_speech_ms": "min_speech_duration_ms",
    "responds": "create_response",
    "interrupts": "interrupt_response",
    "idle_ms": "idle_timeout_ms",
    "eagerness": "eagerness",
}


class Transcription(Struct):
    language: Name | None = None
    languages: Annotated[list[Name], Meta(max_length=100)] | None = None
    model: Any = None
    prompt: Any = None
    keywords: Any = None

    @property
    def only_language(self) -> str | None:
        """Among several, the model finds out which is spoken."""
        return self.language or (self.languages[0] if self.languages and len(self.languages) == 1 else None)


class AudioInput(Struct):
    format: Format | None = None
    turn_detection: TurnDetection | UnsetType | None = UNSET
    transcription: Transcription | None = None
    noise_reduction: Any = None


class VoiceId(Struct):
    id: Name


class AudioOutput(Struct):
    format: Format | None = None
    voice: Name | VoiceId | UnsetType | None = UNSET
    speed: Speed | UnsetType | None = UNSET


class AudioConfig(Struct):
    input: AudioInput | None = None
    output: AudioOutput | None = None


class GatewayOptions(Struct, forbid_unknown_fields=True):
    unit_reports: UnitReports | UnsetType = UNSET
    max_ahead_ms: Annotated[int, Meta(ge=200, le=60_000)] | UnsetType | None = UNSET
    reference_audio: str | UnsetType | None = UNSET
    sampling: Sampling | UnsetType | None = UNSET
    mcp_events: bool | UnsetType = UNSET


class ToolFilter(Struct):
    tool_names: Annotated[list[Name], Meta(max_length=MAX_TOOLS)] | None = None
    read_only: bool | None = None


class Approvals(Struct):
    always: ToolFilter | None = None
    never: ToolFilter | None = None


class Tool(Struct):
    type: Name = "function"
    name: Name = ""
    description: Text | None = None
    parameters: dict[str, Any] | None = None
    # For the type "mcp".
    server_label: Name = ""
    server_url: Text | None = None
    server_description: Any = None
    connector_id: Any = None
    authorization: Text | None = None
    headers: dict[Name, Text] | None = None
    allowed_tools: Annotated[list[Name], Meta(max_length=MAX_TOOLS)] | ToolFilter | None = None
    require_approval: Literal["always", "never"] | Approvals | None = None


class Behaviour(Struct):
    """What a session and a single response can both set."""

    instructions: Text | UnsetType | None = UNSET
    output_modalities: Modalities | None = None
    max_output_tokens: MaxTokens | UnsetType = UNSET
    temperature: Temperature | UnsetType | None = UNSET
    audio: AudioConfig | None = None
    tools: Annotated[list[Tool], Meta(max_length=MAX_TOOLS)] | UnsetType | None = UNSET
    tool_choice: Literal["auto", "none", "required"] | Tool | UnsetType | None = UNSET


class SessionFields(Behaviour):
    type: Literal["realtime"] = "realtime"
    model: Name | None = None
    gateway: GatewayOptions | None = None


class Part(Struct):
    type: Name
    text: Text | None = None
    image_url: str | None = None
    audio: bytes | None = None
    transcript: Text | None = None


class Item(Struct):
    type: Name = "message"
    id: Name | None = None
    role: Literal["user", "assistant", "system"] = "user"
    content: Annotated[list[Part], Meta(max_length=16)] = []
    approval_request_id: Name | None = None
    approve: bool | None = None
    reason: Text | None = None
    call_id: Name | None = None
    name: Name | None = None
    arguments: Annotated[str, Meta(max_length=MAX_RESULT_LENGTH)] | None = None
    output: Annotated[str, Meta(max_length=MAX_RESULT_LENGTH)] | None = None


class SetSentence(Struct, forbid_unknown_fields=True):
    say: Annotated[str, Meta(max_length=MAX_SET_SENTENCE)] = ""
    audio: bytes = b""


class ResponseFields(Behaviour):
    gateway: SetSentence | None = None
    metadata: Annotated[dict[Name, Name], Meta(max_length=16)] | None = None
    conversation: Name | None = None
    input: Annotated[list[Item], Meta(max_length=200)] | None = None


class SessionUpdate(Wire, tag="session.update"):
    session: dict[str, Any]


class Append(Wire, tag="input_audio_buffer.append"):
    audio: bytes


class Commit(Wire, tag="input_audio_buffer.commit"):
    pass


class Clear(Wire, tag="input_audio_buffer.clear"):
    pass


class FrameAppend(Wire, tag="input_video_frame.append"):
    image: str
    composite: str | None = None
    timestamp_ms: Ms | None = None


class ItemCreate(Wire, tag="conversation.item.create"):
    item: Item
    previous_item_id: Name | None = None


class ItemTruncate(Wire, tag="conversation.item.truncate"):
    item_id: Name
    audio_end_ms: Ms


class ItemDelete(Wire, tag="conversation.item.delete"):
    item_id: Name


class ItemRetrieve(Wire, tag="conversation.item.retrieve"):
    item_id: Name


class ResponseCreate(Wire, tag="response.create"):
    response: dict[str, Any] | None = None


class ResponseCancel(Wire, tag="response.cancel"):
    response_id: Name | None = None


class OutputClear(Wire, tag="output_audio_buffer.clear"):
    pass


class PlaybackAck(Wire, tag="playback.ack"):
    played_ms: Ms
    item_id: Name | None = None
    response_id: Name | None = None


class EventAck(Wire, tag="session.event_ack"):
    server_event_seq: Annotated[int, Meta(ge=0)]


class Heartbeat(Wire, tag="session.heartbeat"):
    pass


class SessionClose(Wire, tag="session.close"):
    after_playback: bool = False


# The events that other dialects of this family take as they are.
Shared = (
    SessionUpdate
    | Clear
    | FrameAppend
    | ItemCreate
    | ItemTruncate
    | ItemDelete
    | ItemRetrieve
    | ResponseCreate
    | ResponseCancel
    | OutputClear
    | PlaybackAck
    | EventAck
    | Heartbeat
    | SessionClose
)


def error_fields(problem: Problem) -> dict[str, Any]:
    busy = problem.code in ("queue_full", "too_many_calls", "worker_busy", "rate_limit_exceeded")
    return {
        "type": "rate_limit_error" if busy else "server_error" if problem.ours else "invalid_request_error",
        "code": problem.code,
        "message": problem.message[:2000],
        "param": problem.param,
        "event_id": problem.event_id,
    }
