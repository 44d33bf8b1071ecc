"""A client's persona in the form that other people's models take, wherever they run."""

import re

from duplex.contract import Open, Persona
from duplex.errors import Refusal

MINICPM_INSTRUCTIONS = "Streaming Omni Conversation."
# The demo ends its calls here, and the checkpoint's own limit is not known.
MINICPM_CONTEXT_TOKENS = 8192
_PLAIN_WORD = re.compile(r"[\w -]+(?:\.\d+)?")
# MiniCPM-o's config takes other keys too, and some of those name files.
SAMPLING_KEYS = frozenset(
    {
        "decode_mode",
        "top_k",
        "top_p",
        "listen_prob_scale",
        "listen_top_k",
        "text_repetition_penalty",
        "text_repetition_window_size",
        "length_penalty",
        "max_new_speak_tokens_per_chunk",
        "force_listen_count",
    }
)


def plain_word(value: str, what: str) -> str:
    """A server might take anything else for a path or a URL, and open it."""
    if not _PLAIN_WORD.fullmatch(value):
        raise Refusal("invalid_value", f"{what} must be a plain name")
    return value


def system_prompt(call: Open, default: str | None = None) -> str | None:
    """These models take no history, so after a move or a rollover it rides in the instructions."""
    said = "\n".join(f"{turn.role}: {turn.text}" for turn in call.history if turn.text)
    instructions = call.persona.instructions or default
    return f"{instructions or ''}\n\nThe conversation so far:\n{said}".lstrip() if said else instructions


def sampling_config(persona: Persona) -> dict[str, float | int | str]:
    config = dict(persona.sampling or {})
    for name, value in config.items():
        if isinstance(value, str):
            plain_word(value, name)
    return config if persona.temperature is None else config | {"temperature": persona.temperature}
