"""Live's session object, to and from a session's settings."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import UNSET

from duplex.config import SessionConfig
from duplex.contract import Turn
from duplex.effects import Unsupported
from duplex.errors import CallError
from duplex.events import AddItem, Configure
from duplex_codecs.pcm import AudioFormat
from gateway.dialects.base import Message
from gateway.dialects.live import wire
from gateway.dialects.openai import session as realtime
from gateway.protocols.openai import Behaviour, Format, Tool, VoiceId

_HARMLESS_KEYS = ("safety_identifier",)


def start(fields: dict[str, Any]) -> tuple[wire.Session, list[AddItem | Unsupported | Configure]]:
    """The history comes first, because the model is opened with the settings."""
    given = realtime.parsed(fields, wire.Session, "session")
    if given.store:
        raise _refused("store")
    if given.client and any(each not in (None, "all") for each in given.client.data_channel.values()):
        raise _refused("client.data_channel")
    voice = given.audio.output.voice if given.audio and given.audio.output else None
    named = {"instructions": given.instructions, "voice": voice.id if isinstance(voice, VoiceId) else voice}
    persona, delegate = _delegation(given)
    settings = Configure(
        persona | {name: value for name, value in named.items() if value},
        given.speech_eagerness or UNSET,
        unit_reports=given.gateway.unit_reports if given.gateway else UNSET,
        model=given.model,
        continuous=True,
        delegate=delegate,
        delegates_to_client=bool(given.delegation and given.delegation.type == "client"),
    )
    return given, [*map(_history, given.input or ()), *_left_out(fields, given), settings]


def update(fields: dict[str, Any], delegates: bool | None) -> Iterator[Unsupported | Configure]:
    given = realtime.parsed(fields, wire.Changes, "session")
    if fixed := fields.keys() - set(given.__struct_fields__):
        name = min(fixed)[:64]
        raise CallError(
            "invalid_value", f"{name} cannot change once a session has started", f"session.{name}"
        )
    persona, delegate = _delegation(given)
    if given.delegation and delegates not in (None, delegate is not UNSET):
        raise CallError("invalid_value", "the delegation's type cannot change", "session.delegation.type")
    yield from _left_out(fields, given)
    yield Configure(persona, delegate=delegate)


def audio_format(given: wire.Session) -> AudioFormat:
    named = (given.audio and given.audio.format) or wire.Format()
    if named.rate and (named.rate == 8000) == (named.type == "audio/pcm"):
        raise CallError(
            "invalid_value", "PCM is at 16000 or 24000, and G.711 at 8000", "session.audio.format"
        )
    return realtime.audio_format(Format(named.type, named.rate))


def describe(config: SessionConfig, audio: AudioFormat) -> Message:
    persona, detection = config.persona, config.turn_detection
    delegation: Message = {"type": "client"}
    if config.delegate:
        known = realtime.describe(config, audio, audio)
        responses = {name: known[name] for name in ("tools", "tool_choice")}
        responses |= msgspec.structs.asdict(config.delegate) | {
            "max_output_tokens": persona.max_output_tokens
        }
        delegation = {"type": "responses", "responses": responses}
    return {
        "instructions": persona.instructions,
        "audio": {
            "format": realtime.describe_format(audio) | {"rate": audio.rate},
            "output": {"voice": persona.voice},
        },
        "speech_eagerness": detection and detection.eagerness,
        "delegation": delegation,
    }


def _history(item: wire.InputItem) -> AddItem:
    text = "".join(part.text for part in item.content)
    return AddItem(Turn("", "system" if item.role == "developer" else item.role, text), is_history=True)


def _delegation(given: wire.Changes) -> tuple[dict[str, Any], dict[str, Any] | msgspec.UnsetType]:
    """The changes to the persona and to the delegate."""
    if given.triggers:
        raise _refused("triggers")
    if given.delegation and given.delegation.type == "decisions":
        raise _refused("delegation.decisions")
    if not (given.delegation and given.delegation.type == "responses"):
        return {}, UNSET
    asked = given.delegation.responses or wire.Responses()
    is_hosted = isinstance(asked.tool_choice, Tool) and asked.tool_choice.type != "function"
    behaviour = Behaviour(
        tools=asked.tools,
        tool_choice=None if is_hosted else asked.tool_choice,
        max_output_tokens=asked.max_output_tokens,
    )
    delegate = {"model": asked.model, "instructions": asked.instructions}
    return realtime.persona_changes(behaviour), {k: v for k, v in delegate.items() if v is not UNSET}


def _left_out(fields: dict[str, Any], given: wire.Changes) -> Iterator[Unsupported]:
    asked = {k: v for k, v in fields.items() if k not in (*given.__struct_fields__, *_HARMLESS_KEYS)}
    if given.delegation:
        responses = given.delegation.responses or wire.Responses()
        asked["acknowledgement_delay_ms"] = given.delegation.acknowledgement_delay_ms
        asked |= {name: getattr(responses, name) for name in ("reasoning", "text", "service_tier")}
        asked |= {f"{tool.type} tools": True for tool in responses.tools or () if tool.type != "function"}
    return realtime.left_out(asked)


def _refused(name: str) -> CallError:
    return CallError("unsupported_feature", f"this gateway does not support {name}", f"session.{name}")
