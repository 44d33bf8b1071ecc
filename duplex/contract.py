"""What a session and a worker say to each other. The native link carries these as they are."""

from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

Feature = Literal[
    "instructions",
    "voice",
    "reference_audio",
    "speed",
    "temperature",
    "max_output_tokens",
    "sampling",
    "transcription",
    "text_input",
    "image_input",
    "tools",
    "partial_transcripts",
    "set_sentences",
    "summaries",
]
# What a prompt asks for. Only a model with the feature "set_sentences" is asked to "say", and the last three
# are for a companion.
Task = Literal["reply", "say", "summarise", "choose_tools", "report_results"]


# For estimates, where a model does not count its tokens.
CHARACTERS_PER_TOKEN = 3
MAX_MEMO = 16_000
TOOL_MODES = ("auto", "none", "required")
TOKEN_KINDS = ("input_audio_tokens", "input_image_tokens", "cached_tokens", "output_audio_tokens")
_TOKEN_COUNTS = ("input_tokens", "output_tokens", *TOKEN_KINDS)


class Capabilities(Struct, frozen=True, kw_only=True):
    """What a model declares about itself."""

    name: str = "model"
    slots: int = 1
    sample_rate: int = 24_000
    audio_mode: Literal["delta", "cumulative"] = "delta"
    # A duplex model speaks when it chooses. Any other speaks when asked to respond.
    duplex: bool = True
    step_ms: Annotated[int, Meta(ge=20, le=1000)] = 1000  # The length of a unit.
    # It sends audio all the time, and marks no start or end of a reply.
    endless_speech: bool = False
    short_units: bool = False
    pictures: bool = True  # If not, the gateway spends no work on the camera.
    composites: bool = True
    image_budget: int = 448 * 448
    context_tokens: int | None = None
    # The model drops its oldest units by itself, so it is never reopened for a full context.
    sliding_window: bool = False
    # The most of the conversation that it is given as text. By default that follows from its context.
    history_characters: int | None = None
    wants_companion: bool = True
    tokens_per_unit: int = 13
    tokens_per_image: int = 66
    features: frozenset[Feature] = frozenset()
    sampling_keys: frozenset[str] | None = None  # None takes any
    voices: frozenset[str] | None = None  # in lower case; None takes any
    languages: frozenset[str] | None = None  # such as "en"; None takes any

    def tokens_for(self, images: int) -> int:
        """What a unit with that many images adds to the context."""
        return self.tokens_per_unit + images * self.tokens_per_image


class Tool(Struct, frozen=True):
    """A function that the client can run. `parameters` is a JSON schema."""

    name: str
    description: str = ""
    parameters: dict[str, Any] = {}


class ToolCall(Struct, frozen=True):
    """`arguments` is a JSON object as text. In an `Output` it may come in pieces that share an `id`."""

    id: str
    name: str = ""
    arguments: str = ""
    # The session gives each call an `id` that is unique, and keeps these two for the model alone.
    model_id: str = ""  # The id under which the model made the call.
    extra: str | None = None  # JSON that the model wants back with the call, such as a signature.
    host: str = ""  # If the gateway runs the tool, and not the client: the label of the tool's server.

    @property
    def public_fields(self) -> dict[str, str]:
        return {"id": self.id, "name": self.name, "arguments": self.arguments}


class ListedTool(Struct, frozen=True):
    """A tool of an MCP server."""

    tool: Tool
    is_read_only: bool
    needs_approval: bool  # By the operator's rule.


class Persona(Struct, frozen=True, kw_only=True):
    """How the client wants the model to behave. `None` leaves the choice to the model."""

    instructions: str | None = None
    voice: str | None = None
    reference_audio: bytes | None = None  # PCM16 at 16 kHz
    speed: float | None = None
    temperature: float | None = None
    max_output_tokens: int | None = None
    sampling: dict[str, float | int | str] | None = None
    language: str | None = None
    tools: tuple[Tool, ...] | None = None
    tool_choice: str | None = None  # One of TOOL_MODES, or a tool's name.


class Turn(Struct, frozen=True):
    """One entry of the conversation. An assistant's text is only what was really heard."""

    id: str
    role: Literal["user", "assistant", "system", "tool"]
    text: str = ""
    images: tuple[bytes, ...] = ()
    spoken: bool = False
    # The assistant's call. A turn of the role "tool" has the call's id here, and the result as its text.
    tool_call: ToolCall | None = None
    once: bool = False  # A system turn that asks for one remark, and is then forgotten like any talk.

    @property
    def is_rule(self) -> bool:
        return self.role == "system" and not self.once


class Message(Struct, frozen=True, tag=True):
    pass


class Open(Message, frozen=True):
    """Starts a call. The history is not empty when the call has moved or its context has rolled over."""

    persona: Persona = Persona()
    history: tuple[Turn, ...] = ()
    memo: str = ""  # The last that the model yielded in this call.


class Unit(Message, frozen=True):
    """One step of the call, or less for a model that takes short units. Images are JPEGs."""

    index: int
    start: int
    pcm: bytes
    base: bytes | None = None
    composite: bytes | None = None
    epoch: int = 0
    force_listen: bool = False
    # Silence that keeps a duplex model's clock running while the client waits for its answer.
    filler: bool = False

    @property
    def audio(self) -> NDArray[np.float32]:
        return np.frombuffer(self.pcm, "<i2").astype(np.float32) / np.float32(32768)

    @property
    def images(self) -> list[bytes]:
        return [image for image in (self.base, self.composite) if image is not None]


class Cue(Message, frozen=True):
    """A step in the user's turn. So far the turn spans the samples from `start` to `end`."""

    kind: Literal["started", "paused", "committed"]
    item_id: str
    start: int
    end: int
    history: tuple[Turn, ...] = ()
    epoch: int = 0
    skipped: tuple[tuple[int, int], ...] = ()  # Spans within it that hold the audio of other items.

    def is_outdated_by(self, newer: object) -> bool:
        """Nobody wants the transcript up to a pause once the same turn has paused again or ended."""
        if not isinstance(newer, Cue) or newer is self or newer.kind == "started":
            return False
        return self.kind == "paused" and newer.item_id == self.item_id


class Prompt(Message, frozen=True):
    """Asks for a reply to the conversation so far."""

    history: tuple[Turn, ...]
    persona: Persona = Persona()
    speaks: bool = True
    epoch: int = 0
    # What the model yielded as `speak_up`, or the sentence to say, or the summary so far, or the ids of
    # the tool calls whose results are to be reported.
    note: str = ""
    # For a server that keeps the conversation: the id that the reply will have, and how many milliseconds
    # were played of each turn in the history that was cut off.
    item_id: str = ""
    played_ms: dict[str, int] = {}
    task: Task = "reply"
    in_conversation: bool = True  # If not, a server's own conversation is to be left as it is.


class Stop(Message, frozen=True):
    """Work of an older epoch is no longer wanted."""

    epoch: int


class Output(Message, frozen=True):
    """New samples and new text of a reply."""

    epoch: int
    pcm: bytes = b""
    rate: int = 24_000
    text: str = ""
    end_of_turn: bool = False
    unit: int | None = None  # The newest unit that the model has heard. None in the reply to a prompt.
    attachments: dict[str, Any] = {}
    metadata: dict[str, Any] = {}
    tool_calls: tuple[ToolCall, ...] = ()
    warning: str = ""  # for the client
    speak_up: str = ""  # The model wants a prompt with this note at the next quiet moment.
    busy: bool = False  # It is still working on what it has heard, and may yet speak up about it.
    truncated: bool = False  # The reply has hit its limit of tokens.
    memo: str | None = None  # What the model wants to be given back whenever it is opened again.

    @property
    def has_content(self) -> bool:
        return bool(self.pcm or self.text or self.attachments or self.tool_calls)

    def __post_init__(self) -> None:
        if len(self.pcm) % 2 or not 1 <= self.rate <= 1_000_000:
            raise ValueError("audio must be whole PCM16 samples at a rate of 1 Hz to 1 MHz")
        usage = self.metadata.get("usage", {})
        if not isinstance(usage, dict) or not all(
            isinstance(usage.get(name) or 0, int) for name in _TOKEN_COUNTS
        ):
            raise ValueError("metadata.usage must hold whole numbers")


class Transcript(Message, frozen=True):
    item_id: str  # Empty if the model has found the turn by itself.
    text: str
    partial_to: int | None = None  # The turn is not over, and this is its text up to that sample.
    failure: str = ""  # Why there is no text.
    language: str | None = None  # If the model has detected it.


class Summary(Message, frozen=True):
    """All the text of the answer to a prompt that asks for a summary. No `Stop` cancels such a prompt."""

    text: str
    failure: str = ""


class Done(Message, frozen=True):
    """The worker has finished with this unit and all before it."""

    index: int
    worker_s: float | None = None
    context_tokens: int | None = None
    waited_s: float = 0  # In the worker, behind the unit before it.


class Failure(Message, frozen=True):
    """With an `epoch`, only that epoch's reply has failed. Without one, the call has."""

    code: str
    message: str
    epoch: int | None = None


Request = Open | Unit | Cue | Prompt | Stop
Answer = Output | Transcript | Summary | Done | Failure
