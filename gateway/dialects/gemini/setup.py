"""Gemini's `setup` message as a session's settings."""

import re
from collections.abc import Iterator
from typing import Any

from msgspec import UNSET, Struct, UnsetType

from duplex.config import AutoTools, TurnDetection, VoiceDetection
from duplex.contract import Tool
from duplex.effects import Unsupported
from duplex.errors import CallError
from duplex.events import Configure
from gateway.dialects.gemini import wire
from gateway.protocols.openai import MAX_TEXT_LENGTH, MAX_TOOLS

_EAGERNESS = {"END_SENSITIVITY_HIGH": "high", "END_SENSITIVITY_LOW": "medium"}


class Options(Struct, frozen=True):
    """What of a setup concerns the messages, and not the session."""

    model: str = ""
    gateway: wire.GatewayOptions | None = None
    shows_input_transcript: bool = False
    shows_output_transcript: bool = False
    interrupts: bool = True

    @classmethod
    def of(cls, setup: wire.Setup) -> "Options":
        shown = setup.input_audio_transcription is not None, setup.output_audio_transcription is not None
        return cls(setup.model, setup.gateway, *shown, interrupts(setup))


def interrupts(setup: wire.Setup) -> bool:
    return setup.realtime_input_config.activity_handling != "NO_INTERRUPTION"


def model_name(setup: wire.Setup) -> str | None:
    """Vertex puts a project and a publisher before it."""
    return setup.model.partition("models/")[2] or setup.model or None


def settings(setup: wire.Setup) -> Iterator[Unsupported | Configure]:
    config, told = setup.generation_config, setup.system_instruction
    instructions = (
        "\n".join(part.text or "" for part in told.parts) if isinstance(told, wire.Content) else told
    )
    declared = [each for tool in setup.tools for each in tool.function_declarations or ()]
    if len(instructions or "") > MAX_TEXT_LENGTH or len(declared) > MAX_TOOLS:
        message = f"a setup may have {MAX_TEXT_LENGTH} characters of instructions and {MAX_TOOLS} functions"
        raise CallError("invalid_value", message)
    sampling = {"top_p": config.top_p, "top_k": config.top_k and int(config.top_k), "seed": config.seed}
    persona = {
        "instructions": instructions,
        "voice": config.speech_config.voice_config.prebuilt_voice_config.voice_name,
        "language": config.speech_config.language_code,
        "temperature": config.temperature,
        "max_output_tokens": config.max_output_tokens,
        "sampling": _given(sampling) or None,
        "tools": tuple(map(_tool, declared)) or None,
    }
    if any(tool.function_declarations is None for tool in setup.tools):
        yield Unsupported("tools", "this gateway supports only functionDeclarations as tools")
    yield Configure(
        _given(persona),
        _turn_detection(setup),
        speaks="AUDIO" in map(str.upper, config.response_modalities) if config.response_modalities else UNSET,
        unit_reports=(setup.gateway or wire.GatewayOptions()).unit_reports,
        auto_tools=AutoTools(frozenset(each.name for each in declared if each.behavior == "NON_BLOCKING")),
        kind="replacement",
    )


def _given(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _turn_detection(setup: wire.Setup) -> TurnDetection | UnsetType:
    asked = setup.realtime_input_config.automatic_activity_detection
    eagerness = _EAGERNESS.get(asked.end_of_speech_sensitivity or "")
    options = _given(
        {
            "prefix_ms": asked.prefix_padding_ms,
            "silence_ms": asked.silence_duration_ms,
            "eagerness": eagerness,
        }
    )
    if asked.disabled:
        return None
    return (
        VoiceDetection(**options, interrupts=interrupts(setup)) if options or not interrupts(setup) else UNSET
    )


def _tool(declared: wire.FunctionDeclaration) -> Tool:
    schema = declared.parameters_json_schema or _json_schema(declared.parameters)
    return Tool(declared.name, declared.description, schema or {"type": "object", "properties": {}})


def _json_schema(schema: Any) -> Any:
    """Gemini's own schemas write types in capitals, and its Python SDK writes keywords in snake case."""
    if isinstance(schema, list):
        return list(map(_json_schema, schema))
    if not isinstance(schema, dict):
        return schema
    converted = {}
    for name, value in schema.items():
        keyword = re.sub("_([a-z])", lambda letter: letter[1].upper(), name)
        if keyword == "type" and isinstance(value, str):
            value = [value.lower(), "null"] if schema.get("nullable") else value.lower()
        elif keyword == "properties" and isinstance(value, dict):
            value = {key: _json_schema(each) for key, each in value.items()}
        elif keyword in ("items", "anyOf"):
            value = _json_schema(value)
        if keyword not in ("nullable", "propertyOrdering"):
            converted[keyword] = value
    return converted
