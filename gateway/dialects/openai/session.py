"""OpenAI's session object, to and from the `SessionConfig`."""

from collections.abc import Iterator
from typing import Any, TypeVar

import msgspec
from msgspec import UNSET

from duplex.abilities import abilities
from duplex.config import SessionConfig, VoiceDetection
from duplex.contract import TOOL_MODES, Tool
from duplex.effects import Opened, Unsupported
from duplex.errors import CallError
from duplex.events import Configure
from duplex_codecs.pcm import AudioFormat, Encoding
from gateway.dialects.base import Dialect, Message
from gateway.dialects.openai import mcp
from gateway.protocols import openai as wire
from gateway.protocols.inline import AudioFile, inline_bytes

T = TypeVar("T")

_ENCODINGS: dict[str, Encoding] = {
    "audio/pcm": "pcm16",
    "audio/pcmu": "ulaw",
    "audio/pcma": "alaw",
    "audio/float32": "float32",
}
# What a client sends back from `session.created`, or sets to what happens anyway.
_HARMLESS_KEYS = (
    "id",
    "object",
    "expires_at",
    "capabilities",
    "parallel_tool_calls",
    "truncation",
)


def parsed(fields: dict[str, Any], kind: type[T], param: str) -> T:
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        message, _, path = str(error).partition(" - at `$")
        param += path.rstrip("`")
        raise CallError("invalid_value", f"{param}: {message}", param) from error


def unsupported(fields: dict[str, Any], known: wire.Behaviour) -> Iterator[Unsupported]:
    asked = {
        key: value for key, value in fields.items() if key not in (*known.__struct_fields__, *_HARMLESS_KEYS)
    }
    if known.audio and (source := known.audio.input):
        asked["noise_reduction"] = source.noise_reduction
        if transcription := source.transcription:
            asked |= {
                "transcription.model": transcription.model,
                "transcription.prompt": transcription.prompt,
                "transcription.keywords": transcription.keywords,
            }
    return left_out(
        asked | unsupported_tools(known.tools or [], takes_mcp=isinstance(known, wire.SessionFields))
    )


def unsupported_tools(tools: list[wire.Tool], takes_mcp: bool) -> dict[str, Any]:
    asked: dict[str, Any] = {}
    for tool in tools:
        if tool.type == "mcp" and takes_mcp:
            asked |= {name: value for name, value in mcp.left_out(tool).items() if value}
        elif tool.type != "function":
            asked[f"{tool.type} tools" + " in a single response" * (tool.type == "mcp")] = True
    return asked


def left_out(asked: dict[str, Any]) -> Iterator[Unsupported]:
    for name in [name[:64] for name, value in asked.items() if value][:16]:
        yield Unsupported(name, f"this gateway does not support {name}")


def persona_changes(fields: wire.Behaviour) -> dict[str, Any]:
    audio = fields.audio or wire.AudioConfig()
    output = audio.output or wire.AudioOutput()
    changes: dict[str, Any] = {
        "instructions": fields.instructions,
        "temperature": fields.temperature,
        "max_output_tokens": None if fields.max_output_tokens == "inf" else fields.max_output_tokens,
        "voice": output.voice.id if isinstance(output.voice, wire.VoiceId) else output.voice,
        "speed": None if output.speed == 1 else output.speed,
        "language": audio.input.transcription.only_language
        if audio.input and audio.input.transcription
        else UNSET,
        "tools": fields.tools and tuple(_tool(tool) for tool in fields.tools if tool.type == "function"),
        "tool_choice": fields.tool_choice.name
        if isinstance(fields.tool_choice, wire.Tool)
        else fields.tool_choice,
    }
    changes["tools"] = None if changes["tools"] == [] else changes["tools"]
    return {name: value for name, value in changes.items() if value is not UNSET}


def _tool(given: wire.Tool) -> Tool:
    if not given.name:
        raise CallError("invalid_value", "every tool needs a name", "tools")
    return Tool(given.name, given.description or "", given.parameters or {"type": "object", "properties": {}})


def to_configure(fields: wire.SessionFields) -> Configure:
    persona, options = persona_changes(fields), fields.gateway or wire.GatewayOptions()
    if options.sampling is not UNSET:
        persona["sampling"] = options.sampling
    if options.reference_audio is not UNSET:
        voice = options.reference_audio
        persona["reference_audio"] = AudioFile(inline_bytes(voice, "reference audio")) if voice else None
    detection = fields.audio.input.turn_detection if fields.audio and fields.audio.input else UNSET
    return Configure(
        persona,
        voice_detection(detection) if isinstance(detection, wire.TurnDetection) else detection,
        "audio" in fields.output_modalities if fields.output_modalities else UNSET,
        options.unit_reports,
        options.max_ahead_ms,
        model=fields.model or UNSET,
        mcp=mcp.choices(fields.tools),
        mcp_events=options.mcp_events,
    )


def preset(dialect: Dialect, session: dict[str, Any] | None) -> Iterator[Configure]:
    """A client secret's session, for a dialect that has other names for it and its own audio formats."""
    if session:
        fields = parsed(session, wire.SessionFields, "session")
        dialect.model = dialect.model or fields.model
        yield msgspec.structs.replace(to_configure(fields), kind="preset")


def audio_format(given: wire.Format, usual_rate: int = 24_000) -> AudioFormat:
    encoding = _ENCODINGS[given.type]
    return AudioFormat(encoding, given.rate or (8000 if encoding in ("ulaw", "alaw") else usual_rate))


def describe(config: SessionConfig, source: AudioFormat, target: AudioFormat) -> Message:
    persona, detection = config.persona, config.turn_detection
    choice = persona.tool_choice or "auto"
    return {
        "type": "realtime",
        "object": "realtime.session",
        "instructions": persona.instructions or "",
        "output_modalities": ["audio" if config.speaks else "text"],
        "max_output_tokens": persona.max_output_tokens or "inf",
        "tools": [{"type": "function", **msgspec.structs.asdict(tool)} for tool in persona.tools or ()]
        + list(map(mcp.describe_choice, config.mcp)),
        "tool_choice": choice if choice in TOOL_MODES else {"type": "function", "name": choice},
        "audio": {
            "input": {
                "format": describe_format(source),
                "transcription": {"language": persona.language} if persona.language else None,
                "turn_detection": detection and _describe_detection(detection),
            },
            "output": {
                "format": describe_format(target),
                "voice": persona.voice,
                "speed": persona.speed or 1.0,
            },
        },
    }


def voice_detection(given: wire.TurnDetection) -> VoiceDetection:
    options = {ours: getattr(given, theirs) for ours, theirs in wire.DETECTION_FIELDS.items()}
    eagerness = "medium" if given.eagerness in (None, "auto") else given.eagerness
    options["eagerness"] = eagerness if given.type == "semantic_vad" else None
    return VoiceDetection(**{name: value for name, value in options.items() if value is not None})


def _describe_detection(detection: VoiceDetection) -> Message:
    reactions = {
        "create_response": detection.responds,
        "interrupt_response": detection.interrupts,
        "idle_timeout_ms": detection.idle_ms,
    }
    if detection.eagerness:
        return {"type": "semantic_vad", "eagerness": detection.eagerness, **reactions}
    return {
        "type": "server_vad",
        "threshold": detection.threshold,
        "prefix_padding_ms": detection.prefix_ms,
        "silence_duration_ms": detection.silence_ms,
        **reactions,
    }


def describe_format(given: AudioFormat) -> Message:
    name = next(name for name, encoding in _ENCODINGS.items() if encoding == given.encoding)
    return {"type": name} if given.encoding in ("ulaw", "alaw") else {"type": name, "rate": given.rate}


def describe_capabilities(opened: Opened) -> Message:
    capabilities, features = opened.capabilities, opened.capabilities.features | opened.companion
    found = abilities(capabilities, opened.companion)
    return {
        "worker": capabilities.name,
        "duplex": capabilities.duplex,
        "step_ms": capabilities.step_ms,
        "composites": capabilities.composites,
        "tools": "tools" in features,
        "context_tokens": capabilities.context_tokens,
        "features": sorted(features),
        "has": {name: each.by for name, each in found.items() if each.by},
        "lacks": {name: each.remedy for name, each in found.items() if not each.by},
        "max_duration_s": opened.max_duration_s,
        "camera": _describe_camera(opened),
    }


def _describe_camera(opened: Opened) -> Message:
    """What the model will really use of a camera. Without a size, it takes any."""
    model, pixels = opened.capabilities, opened.image_budget or None
    # Only where units are whole seconds can a client know which of its frames will be cells.
    cells = max(1, opened.stack_frames - 1) if model.duplex and not model.short_units else 1
    return {
        "frames_per_s": opened.stack_frames,
        "base_pixels": pixels,
        "cell_pixels": pixels and pixels // cells,
    }
