"""Files from the Hugging Face hub. One that is in the cache is used without asking the hub about it again."""

import io
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError
from tqdm import tqdm

from gateway.base import progress

WEIGHTS = "model.safetensors"
_SMALL_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json")
REPORT_BYTES = 20_000_000


def file(repository: str, name: str) -> Path:
    if isinstance(cached := try_to_load_from_cache(repository, name), str):
        return Path(cached)
    return Path(hf_hub_download(repository, name, tqdm_class=_reporter()))


def pretrained(name: str, *other_files: str, generates: bool = True) -> str:
    """What to give to `from_pretrained`: a folder if all of the model is here, and otherwise its name."""
    if Path(name).exists():
        return name
    with suppress(EntryNotFoundError):  # Then transformers finds weights of another shape, or says why not.
        folder = file(name, WEIGHTS).parent
        if all(
            (folder / each).exists()
            for each in (*_SMALL_FILES, *other_files, *["generation_config.json"] * generates)
        ):
            return str(folder)
    return name


def _reporter() -> Any:
    """A progress bar that logs. The hub may make two for one file, so they share what has been told."""
    told = 0

    class Reporter(tqdm):  # type: ignore[misc]
        def __init__(self, **options: Any) -> None:
            super().__init__(**options | {"file": io.StringIO(), "mininterval": 1})

        def display(self, *_: object, **__: object) -> None:
            nonlocal told
            if self.total and self.n >= told + REPORT_BYTES:
                told = self.n
                progress.detail(f"downloaded {told // 10**6:.0f} of {self.total // 10**6:.0f} MB")

    return Reporter
