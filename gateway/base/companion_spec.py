"""The value of `--companion`, and how a gateway asks for the stages of a companion that is its child."""

import importlib.util
from functools import cache
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qsl, urlencode

from duplex.contract import Capabilities, Feature
from gateway.base.errors import UserError

# The packages that each stage of a built-in model needs, unless this option names a server for it.
STAGE_PACKAGES = {
    "stt_url": ("torch", "transformers", "silero_vad"),
    "llm_url": ("torch", "transformers"),
    "tts_url": ("piper",),
}
_OPTIONS = ("stt", "tts", "language", "tts_voice", "device", "slots", "socket")
_SERVER_OPTIONS = tuple(f"{stage}_{part}" for stage in ("stt", "llm", "tts") for part in ("url", "model"))


class CompanionSpec(NamedTuple):
    """A remote worker's `url`, or else a child's `options`. Their "socket" is set once it has a parent."""

    url: str
    options: dict[str, str]

    @property
    def socket(self) -> Path | None:
        return Path(self.options["socket"]) if "socket" in self.options else None

    @property
    def text(self) -> str:
        return self.url or f"auto?{urlencode(self.options)}"

    def offer(self, model: Capabilities) -> frozenset[Feature]:
        """What a child could do. Local models are costly, so they are loaded only for a real need."""
        thinks = "llm_url" in self.options
        may_load = "transcription" not in model.features or (thinks and "tools" not in model.features)
        offer: set[Feature] = {"summaries", "text_input", "tools"} if thinks else set()
        stages: dict[Feature, str] = {"transcription": "stt_url", "set_sentences": "tts_url"}
        for feature, url in stages.items():
            if url in self.options or (may_load and not missing_packages(url)):
                offer.add(feature)
        return frozenset(offer)


def parse_companion(text: str) -> CompanionSpec | None:
    target, _, query = text.partition("?")
    if text == "off":
        return None
    if target.startswith(("ws://", "wss://")):
        return CompanionSpec(text, {})
    if target != "auto":
        raise UserError("--companion: give auto, off or a worker's URL such as ws://host:9000")
    options = dict(parse_qsl(query))
    if unknown := options.keys() - {*_OPTIONS, *_SERVER_OPTIONS}:
        raise UserError(f"--companion has no option {min(unknown)!r}; it takes: {', '.join(_OPTIONS[:-1])}")
    if not (slots := options.get("slots", "1")).isdecimal() or not int(slots):
        raise UserError(f"--companion: slots must be a whole number above 0, not {slots!r}")
    return CompanionSpec("", options)


@cache
def missing_packages(url_option: str) -> list[str]:
    return [name for name in STAGE_PACKAGES[url_option] if importlib.util.find_spec(name) is None]


def ask_for(socket: Path, features: frozenset[Feature]) -> None:
    """Files carry this, because with `--processes` the child's parent is another process."""
    for feature in features:
        socket.with_suffix(f".needs-{feature}").touch()


def asked_for(socket: Path) -> set[str]:
    return {file.suffix.removeprefix(".needs-") for file in socket.parent.glob(f"{socket.name}.needs-*")}
