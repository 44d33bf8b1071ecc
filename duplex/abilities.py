"""What a call can do with its model, and which of that the companion does."""

from typing import Literal, NamedTuple

from duplex.contract import CHARACTERS_PER_TOKEN, Capabilities, Feature

HISTORY_CHARACTERS = 64_000
# The most of a fresh context that the transcript may take.
TRANSCRIPT_SHARE = 0.2
COMPANION_FEATURES: frozenset[Feature] = frozenset(
    {"transcription", "set_sentences", "summaries", "text_input", "tools"}
)
_EXTRA = "the 'models' extra"


class Ability(NamedTuple):
    by: Literal["model", "companion"] | None
    remedy: str = ""  # If the call lacks it: what would add it, or why nothing can.


def history_room(model: Capabilities) -> int:
    """How many characters of the conversation a model is given when it is opened."""
    by_context = int((model.context_tokens or 0) * TRANSCRIPT_SHARE * CHARACTERS_PER_TOKEN)
    limits = by_context or None, model.history_characters, HISTORY_CHARACTERS
    return min(limit for limit in limits if limit is not None)


def takes_notes(model: Capabilities) -> bool:
    return "text_input" in model.features or ("instructions" in model.features and history_room(model) > 0)


def companion_share(model: Capabilities, offer: frozenset[Feature], can_detect: bool) -> frozenset[Feature]:
    """What a companion with that `offer` does for this model: what the model cannot, and can make use of."""
    share = set(offer & COMPANION_FEATURES - model.features if model.wants_companion else ())
    if model.duplex and not can_detect:
        share.discard("transcription")
    has_transcripts = "transcription" in share | model.features
    if not (has_transcripts and history_room(model)):
        share.discard("summaries")
    if not (has_transcripts and "set_sentences" in offer):
        share -= {"tools", "text_input"}
    return frozenset(share)


def abilities(model: Capabilities, companion: frozenset[Feature]) -> dict[str, Ability]:
    """`companion` is the result of `companion_share`."""
    has = model.features | companion
    hear = "" if "transcription" in has else f"{_EXTRA}, or --stt-url with --vad-model"
    speak = "" if "set_sentences" in has else f"{_EXTRA}, or --tts-url"
    think = "--llm-url" + (
        f", with {_EXTRA} or --stt-url, --vad-model and --tts-url" if hear or speak else ""
    )
    no_history = "" if history_room(model) else "this model cannot be given any text"

    def source(feature: Feature, needs: str, obstacle: str = "") -> Ability:
        if obstacle or feature not in has:
            is_hopeless = not (obstacle or model.wants_companion)
            return Ability(
                None, obstacle or ("this model takes no companion" if is_hopeless else f"add {needs}")
            )
        return Ability("companion" if feature in companion else "model")

    return {
        "captions": source("transcription", hear),
        "memory": source("transcription", hear, no_history),
        "summary": source("summaries", think, no_history),
        "notes": Ability("model")
        if takes_notes(model)
        else Ability(None, "this model takes no instructions"),
        "greeting": source("text_input", think),
        "set_sentences": source("set_sentences", speak),
        "tools": source("tools", think),
        "camera": Ability("model") if model.pictures else Ability(None, "this model takes no images"),
    }
