"""Turns what a client asks for into settings that its worker can honour."""

import math
from typing import Any

import msgspec
from msgspec import UNSET
from msgspec.structs import replace

from duplex.config import Delegate, SessionConfig, VoiceDetection
from duplex.context import Context
from duplex.contract import CHARACTERS_PER_TOKEN, Capabilities, Persona, Tool
from duplex.effects import Unsupported
from duplex.events import Configure

# The share of a model's context that instructions may take. More would leave it no room to listen.
INSTRUCTIONS_SHARE = 0.5
_FEATURES = {"language": "transcription", "tool_choice": "tools"}
_ABILITIES = {"transcription": "captions", "tools": "tools"}
NO_DETECTOR = (
    "this gateway has no voice detection model: install the 'models' extra or start it with --vad-model"
)


def configured(
    config: SessionConfig, change: Configure, call: Context, can_detect: bool
) -> tuple[SessionConfig, list[Unsupported]]:
    """What the model or the gateway cannot honour is left out, and listed."""
    persona, left_out = changed_persona(config.persona, change.persona, call)
    given = {
        name: value
        for name in config.__struct_fields__
        if (value := getattr(change, name, UNSET)) is not UNSET
    }
    if isinstance(change.turn_detection, str):
        detection = VoiceDetection(
            eagerness=None if change.turn_detection == "auto" else change.turn_detection
        )
        given["turn_detection"] = None if call.profile.speaks_by_itself else detection
    if change.delegate is not UNSET:
        given["delegate"] = replace(config.delegate or Delegate(), **change.delegate)
    if given.get("turn_detection") and not can_detect:
        left_out.append(Unsupported("turn_detection", NO_DETECTOR))
        given["turn_detection"] = None
    config = replace(config, **given | {"persona": persona})
    if (change.mcp or change.delegates_to_client) and "tools" not in call.features:
        left_out.append(Unsupported("tools", call.lacks("tools")))
    if config.delegate and config.delegate.instructions:
        both = config.whole_persona.instructions
        accepted, refused = changed_persona(persona, {"instructions": both}, call)
        if accepted.instructions != both:
            return replace(config, delegate=Delegate(config.delegate.model)), left_out + refused
    return config, left_out


def changed_persona(
    persona: Persona, changes: dict[str, Any], call: Context
) -> tuple[Persona, list[Unsupported]]:
    capabilities, accepted, refused = call.capabilities, {}, []
    for name, value in changes.items():
        feature = _FEATURES.get(name, name)
        if name == "sampling" and value and (known := capabilities.sampling_keys) is not None:
            refused += [Unsupported(key, lacks(capabilities, key)) for key in value if key not in known]
            value = {key: setting for key, setting in value.items() if key in known}
        if name == "tools" and value:  # In a request that was saved with its call, they are plain data.
            value = msgspec.convert(value, tuple[Tool, ...])
        if name == "language" and value:
            value = value.replace("_", "-").partition("-")[0].lower()  # The language of a BCP 47 tag.
        if name == "instructions" and value and name not in call.features and "text_input" in call.companion:
            accepted[name] = value
            refused.append(Unsupported(name, f"{lacks(capabilities, name)}, so only the companion gets them"))
        elif name == "instructions" and len(value or "") > (most := _longest_instructions(capabilities)):
            refused.append(
                Unsupported(
                    name,
                    f"this model's context leaves room for {most:.0f} characters of instructions",
                    is_error=True,
                )
            )
        elif name == "voice" and value and (voices := capabilities.voices) and value.lower() not in voices:
            message = f"{lacks(capabilities, f'the voice {value!r}')}; it has {', '.join(sorted(voices))}"
            refused.append(Unsupported(name, message))
        elif name == "language" and value and value not in (capabilities.languages or [value]):
            refused.append(Unsupported(name, lacks(capabilities, f"the language {value!r}")))
        elif value is None or feature in call.features:
            accepted[name] = value or (0 if value == 0 else None)
        elif value not in ("", {}, ()) and name != "tool_choice":
            ability = _ABILITIES.get(feature)
            refused.append(
                Unsupported(feature, call.lacks(ability) if ability else lacks(capabilities, feature))
            )
    return replace(persona, **accepted), refused


def _longest_instructions(capabilities: Capabilities) -> float:
    return (capabilities.context_tokens or math.inf) * INSTRUCTIONS_SHARE * CHARACTERS_PER_TOKEN


def lacks(capabilities: Capabilities, feature: str) -> str:
    return f"the model {capabilities.name!r} does not support {feature}"
