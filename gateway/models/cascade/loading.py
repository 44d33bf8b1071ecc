"""Makes each stage of the cascade: from a server's URL, or else from a model that runs here.

Local models are imported late, so that a cascade of three servers needs none of their packages. Each is run
once, because its first run is several times slower and no caller should get that.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from duplex import Persona, Turn
from gateway.base import progress
from gateway.models.cascade.remote_chat import RemoteLanguageModel
from gateway.models.cascade.servers import RemoteSynthesiser, RemoteTranscriber
from gateway.models.cascade.stages import LanguageModel, Synthesiser, Transcriber

if TYPE_CHECKING:
    from gateway.models.cascade.hardware import Hardware

WHISPER = "openai/whisper-base"
VOICES = "en_US-ljspeech-medium,en_US-john-medium"
TEXT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
ROUTER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
SMALL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
LARGER_VLM = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"


def transcriber(name: str, url: str | None, served: str | None, device: str) -> Transcriber:
    progress.step(f"step 1 of 3, speech recognition ({_shown(url, name)})")
    if url:
        return RemoteTranscriber(url, served)
    from gateway.models.cascade.whisper import Whisper

    return Whisper(name, _hardware(device))


def language_model(
    llm: str | None, vlm: str | None, router: str | None, url: str | None, served: str | None, device: str
) -> LanguageModel:
    if url:
        progress.step("step 2 of 3, the language model (a server)")
        return RemoteLanguageModel(url, served)
    from gateway.models.cascade.intent import Intents
    from gateway.models.cascade.small_models import SmallModels
    from gateway.models.cascade.smolvlm import SmolVlm, SmolVlmChat
    from gateway.models.cascade.text_model import TextModel

    def announced(name: str) -> str:
        progress.step(f"step 2 of 3, the language model ({_shown(None, name)})")
        return name

    hardware = _hardware(device)
    text = TextModel(announced(llm or TEXT_MODEL), hardware)
    vision = SmolVlm(announced(vlm or (SMALL_VLM if hardware.is_cpu else LARGER_VLM)), hardware)
    SmolVlmChat(vision).prepare([Turn("", "user", "Hello")])
    return SmallModels(Intents(announced(router or ROUTER)), text, vision)


def synthesiser(voices: str, url: str | None, served: str | None, served_voice: str) -> Synthesiser:
    progress.step(f"step 3 of 3, the voice ({_shown(url, 'Piper')})")
    if url:
        return RemoteSynthesiser(url, served, served_voice)
    from gateway.models.cascade.piper import Piper

    piper = Piper(voices)
    piper.speak("Ready.", Persona(), None)
    return piper


@contextmanager
def without_collection() -> Iterator[None]:
    """torch and transformers make many lasting objects, which the collector would go through often."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _shown(url: str | None, name: str) -> str:
    """Anyone who opens the page may read it, so it has no address and no path."""
    return "a server" if url else Path(name).name


def _hardware(device: str) -> "Hardware":
    import transformers

    from gateway.models.cascade.hardware import choose_hardware

    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    # Loading from disk needs no progress bar. Downloads are reported by hub.py.
    transformers.logging.set_tqdm_hook(lambda make, args, options: make(*args, **options | {"disable": True}))
    return choose_hardware(device)
