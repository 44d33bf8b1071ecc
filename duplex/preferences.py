"""Turns what a client asks for into settings that its worker can honour."""

import math
from typing import Any

import msgspec
from msgspec import UNSET
from msgspec.structs import replace

from duplex.config import SessionConfig, VoiceDetection
from duplex.contract import CHARACTERS_PER_TOKEN, Capabilities, Persona
from duplex.effects import Unsupported
from duplex.errors import Refusal
from duplex.events import Configure

# The share of a model's context that instructions may take. More would leave it no room to listen.
INSTRUCTIONS_SHARE = 0.5
MAX_TOOLS_BYTES = 256 << 10
_FEATURES = {"language": "transcription", "tool_choice": "tools"}
NO_DETECTOR = (
    "this gateway has no voice detection model: install the 'models' extra or start it with --vad-model"
)


def configured(
    config: SessionConfig, change: Configure, capabilities: Capabilities, can_detect: bool
) -> tuple[SessionConfig, list[Unsupported]]:
    persona, refused = changed_persona(config.persona, change.persona, capabilities)
    detection = config.turn_detection if change.turn_detection is UNSET else change.turn_detection
    if detection == "auto":
        detection = None if capabilities.duplex else VoiceDetection()
    if detection is not None and not can_detect:
        refused.append(Unsupported("turn_detection", NO_DETECTOR))
        detection = None
    speaks = config.speaks if change.speaks is UNSET else change.speaks
    reports = config.unit_reports if change.unit_reports is UNSET else change.unit_reports
    ahead_ms = config.max_ahead_ms if change.max_ahead_ms is UNSET else change.max_ahead_ms
    return SessionConfig(persona, detection, speaks, reports, ahead_ms), refused


def changed_persona(
    persona: Persona, changes: dict[str, Any], capabilities: Capabilities
) -> tuple[Persona, list[Unsupported]]:
    accepted, refused = {}, []
    for name, value in changes.items():
        feature = _FEATURES.get(name, name)
        if name == "sampling" and value and (known := capabilities.sampling_keys) is not None:
            refused += [Unsupported(key, lacks(capabilities, key)) for key in value if key not in known]
            value = {key: setting for key, setting in value.items() if key in known}
        if name == "tools" and len(msgspec.json.encode(value)) > MAX_TOOLS_BYTES:
            raise Refusal("invalid_value", f"the tools may take at most {MAX_TOOLS_BYTES} bytes", "tools")
        if name == "language" and value:
            value = value.replace("_", "-").partition("-")[0].lower()  # The language of a BCP 47 tag.
        if name == "instructions" and len(value or "") > (most := _longest_instructions(capabilities)):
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
        elif value is None or feature in capabilities.features:
            accepted[name] = value or (0 if value == 0 else None)
        elif value not in ("", {}, ()) and name != "tool_choice":
            refused.append(Unsupported(feature, lacks(capabilities, feature)))
    return replace(persona, **accepted), refused


def _longest_instructions(capabilities: Capabilities) -> float:
    return (capabilities.context_tokens or math.inf) * INSTRUCTIONS_SHARE * CHARACTERS_PER_TOKEN


def lacks(capabilities: Capabilities, feature: str) -> str:
    return f"the model {capabilities.name!r} does not support {feature}"
