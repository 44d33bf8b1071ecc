"""MiniCPM-o's prompt, sampling and window settings, which are the same wherever the model runs."""

import re

from duplex.contract import Feature, Persona
from duplex.errors import CallError

MINICPM_FEATURES: frozenset[Feature] = frozenset(
    {"instructions", "reference_audio", "temperature", "sampling"}
)
MINICPM_INSTRUCTIONS = "Streaming Omni Conversation."
# The demo ends its calls here, and the checkpoint's own limit is not known.
MINICPM_CONTEXT_TOKENS = 8192
# The checkpoint's own default. A larger window stalls the model for longer each time that it slides.
MINICPM_WINDOW_TOKENS = 8000
_PLAIN_WORD = re.compile(r"[\w -]+(?:\.\d+)?")
SAMPLING_DEFAULTS: dict[str, float | int | str] = {
    "decode_mode": "sampling",
    "temperature": 0.7,
    "top_k": 20,
    "top_p": 0.8,
    "listen_prob_scale": 1.0,
    "text_repetition_penalty": 1.05,
    "text_repetition_window_size": 512,
    "length_penalty": 1.1,
    "max_new_speak_tokens_per_chunk": 20,
    "force_listen_count": 3,
}
# MiniCPM-o's config takes other keys too, and some of those name files.
SAMPLING_KEYS = frozenset({*SAMPLING_DEFAULTS, "listen_top_k"} - {"temperature"})


def plain_word(value: str, what: str) -> str:
    """A server might take anything else for a path or a URL, and open it."""
    if not _PLAIN_WORD.fullmatch(value):
        raise CallError("invalid_value", f"{what} must be a plain name")
    return value


def sampling_config(persona: Persona) -> dict[str, float | int | str]:
    config = dict(persona.sampling or {})
    for name, value in config.items():
        if isinstance(value, str):
            plain_word(value, name)
    return config if persona.temperature is None else config | {"temperature": persona.temperature}


def sliding_window(tokens: int | None) -> dict[str, int | str]:
    """MiniCPM-o's settings for a window of that size. When it is full, the oldest quarter is dropped."""
    if not tokens:
        return {}
    sizes = {"basic_window_high_tokens": tokens, "basic_window_low_tokens": tokens * 3 // 4}
    return {"sliding_window_mode": "basic", **sizes}
