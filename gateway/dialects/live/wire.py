"""The shapes of OpenAI Live's client events."""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType, field

from duplex.config import Eagerness, UnitReports
from gateway.protocols.openai import (
    MAX_TOOLS,
    FrameAppend,
    Item,
    Name,
    SessionClose,
    Text,
    Tool,
    VoiceId,
    Wire,
)

MAX_INPUT_ITEMS = 128


class Format(Struct):
    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: Literal[8000, 16_000, 24_000] | None = None


class Output(Struct):
    voice: Name | VoiceId | None = None


class Audio(Struct):
    format: Format | None = None
    output: Output | None = None


class Responses(Struct):
    model: Name | UnsetType = UNSET
    instructions: Text | UnsetType | None = UNSET
    tools: Annotated[list[Tool], Meta(max_length=MAX_TOOLS)] | UnsetType | None = UNSET
    tool_choice: Literal["auto", "none", "required"] | Tool | UnsetType | None = UNSET
    max_output_tokens: Annotated[int, Meta(ge=1, le=100_000)] | UnsetType | None = UNSET
    reasoning: Any = None
    text: Any = None
    service_tier: Any = None


class Delegation(Struct):
    type: Literal["client", "responses", "decisions"]
    responses: Responses | None = None
    acknowledgement_delay_ms: Any = None


class _Words(Struct):
    text: Text


class InputItem(Struct):
    role: Literal["developer", "user", "assistant"]
    content: Annotated[list[_Words], Meta(max_length=1)]


class Client(Struct):
    data_channel: dict[str, Any] = {}


class GatewayOptions(Struct, forbid_unknown_fields=True):
    unit_reports: UnitReports = "none"


class Changes(Struct, kw_only=True):
    delegation: Delegation | None = None
    triggers: list[Any] | None = None


class Session(Changes):
    model: Name
    instructions: Text | None = None
    audio: Audio | None = None
    input: Annotated[list[InputItem], Meta(max_length=MAX_INPUT_ITEMS)] | None = None
    speech_eagerness: Eagerness | None = None
    store: bool | None = None
    client: Client | None = None
    gateway: GatewayOptions | None = None


class _Transport(Struct):
    type: Literal["webrtc"]
    sdp: str
    wake_policy: Any = None


class Offer(Struct):
    transport: _Transport
    session: dict[str, Any] = field(default_factory=dict)


class Start(Wire, tag="session.start"):
    session: dict[str, Any]


class Update(Wire, tag="session.update"):
    session: dict[str, Any]


class Append(Wire, tag="session.input_audio.append"):
    audio: bytes


class Mute(Wire, tag="session.input_audio.mute"):
    pass


class Unmute(Wire, tag="session.input_audio.unmute"):
    pass


class Instructions(Wire, tag="session.instructions.append"):
    content: Annotated[Text, Meta(min_length=1)]


class Thinking(Instructions, tag="session.thinking.append"):
    pass


class Commentary(Instructions, tag="session.commentary.append"):
    pass


class ItemCreate(Wire, tag="response.item.create"):
    item: Item


class ResponseCreate(Wire, tag="response.create"):
    pass


Event = (
    Start
    | Update
    | Append
    | FrameAppend
    | Mute
    | Unmute
    | Instructions
    | Thinking
    | Commentary
    | ItemCreate
    | ResponseCreate
    | SessionClose
)
