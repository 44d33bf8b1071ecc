"""A request for one of Gemini's ephemeral tokens, as the terms of a client secret."""

import time
from datetime import datetime
from typing import Any, NamedTuple

import msgspec

from duplex.errors import CallError
from duplex.events import Configure
from gateway.dialects.gemini import setup, wire

USUAL_LIFETIME_S = 60


class _Asked(msgspec.Struct):
    uses: int = 1
    new_session_expire_time: datetime | None = None
    bidi_generate_content_setup: wire.Setup | None = None


class TokenRequest(NamedTuple):
    expires_at: float
    is_for_one_call: bool
    session: dict[str, Any]  # In OpenAI's format, as every secret has it.

    @classmethod
    def parse(cls, body: bytes) -> "TokenRequest":
        try:
            asked = wire.convert(msgspec.json.decode(body or b"{}"), _Asked)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise CallError("invalid_json", f"cannot read the request: {error}") from error
        if asked.uses not in (0, 1):
            raise CallError("invalid_value", "a token is for one call, or with 0 uses for any number", "uses")
        until, given = asked.new_session_expire_time, asked.bidi_generate_content_setup
        expires_at = until.timestamp() if until else time.time() + USUAL_LIFETIME_S
        return cls(expires_at, asked.uses == 1, _session(given) if given else {})


def _session(given: wire.Setup) -> dict[str, Any]:
    change = next(each for each in setup.settings(given) if isinstance(each, Configure))
    persona = change.persona
    session = {name: persona.get(name) for name in ("instructions", "temperature", "max_output_tokens")}
    session["model"] = setup.model_name(given)
    session["tools"] = msgspec.to_builtins(persona.get("tools"))
    session["gateway"] = {"sampling": persona.get("sampling")}
    session["audio"] = {
        "input": {"transcription": {"language": persona.get("language")}},
        "output": {"voice": persona.get("voice")},
    }
    if change.speaks is not msgspec.UNSET:
        session["output_modalities"] = ["audio" if change.speaks else "text"]
    return {name: value for name, value in session.items() if value is not None}
