"""What the commands share: options that are also variables, and printing other people's text."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlencode

import typer
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from gateway.base.errors import UserError
from gateway.recording.reader import is_recording


def setting(usage: str, description: str, **options: Any) -> Any:
    """An option such as "--max-wait SECONDS", which can also be given as DUPLEX_MAX_WAIT."""
    flag, _, value = usage.partition(" ")
    variable = "DUPLEX_" + flag.removeprefix("--").upper().replace("-", "_")
    return typer.Option(flag, metavar=value or None, help=description, envvar=variable, **options)


def cascade_servers(**stages: tuple[str | None, str | None]) -> dict[str, str]:
    """The cascade's options, from each stage's URL and model."""
    named = {
        f"{stage}_{part}": text
        for stage, given in stages.items()
        if given[0]
        for part, text in zip(("url", "model"), given, strict=True)
    }
    return {name: text for name, text in named.items() if text}


def plain(text: str) -> str:
    """One line that cannot steer the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]+", " ", text)


def print_table(
    console: Console,
    heads: Sequence[str],
    rows: Iterable[Sequence[str]],
    justify: Literal["left", "right"] = "right",
) -> None:
    columns = (
        Column(Text(plain(head)), justify=justify if at else "left", overflow="fold")
        for at, head in enumerate(heads)
    )
    table = Table(*columns, box=None)
    for row in rows:
        table.add_row(*(Text(plain(cell)) for cell in row))
    console.print("", table)


def check_output(out: Path | None, *inputs: Path) -> None:
    if out and not out.parent.is_dir():
        raise UserError(f"cannot write {out}: there is no folder {out.parent}")
    if out and out.exists() and any(out.samefile(file) for file in inputs):
        raise UserError(f"{out} is the input itself; choose another file to write")
    if out and out.is_dir():
        raise UserError(f"{out} is a folder; name a file to write")
    # Only plain files are looked into: reading a pipe would block.
    if out and out.is_file() and is_recording(out):
        raise UserError(f"{out} is a recording; choose another file to write")


STACK_FRAMES = setting(
    "--stack-frames N", "Frames per unit: a base and the composite's cells.", min=1, max=30
)
IMAGE_BUDGET = setting(
    "--image-budget PIXELS",
    "Pixels in a base frame; twice that in a composite. 0 keeps sizes. [default: the model's]",
    min=0,
)
WORD_MODEL = setting("--word-model MODEL", "The Whisper that times words: a hub name or a folder.")
MODEL = typer.Option("--model", metavar="NAME", help="Which of the gateway's models.")
URL = typer.Option("--url", metavar="URL", help="The gateway.")
TRANSPORT = typer.Option("--transport", help="How to reach it.")
API_KEY = setting("--api-key KEY", "Its API key.")
REFERENCE_AUDIO = setting("--reference-audio FILE", "The voice for model servers, if a client brings none.")
WORKER_SECRET = setting("--worker-secret SECRET", "The secret that gateways and native workers share.")
ALLOW_ANYONE = setting("--allow-anyone", "Listen beyond loopback with no key or secret.")
LLM_URL = setting("--llm-url URL", "An OpenAI-compatible chat server for the cascade or the companion.")
LLM_MODEL = setting("--llm-model NAME", "Its name. [default: the first listed that works]")
STT_URL = setting("--stt-url URL", "An OpenAI-compatible transcription server for them.")
STT_MODEL = setting("--stt-model NAME", "Its model. [default: the first listed that works]")
TTS_URL = setting("--tts-url URL", "An OpenAI-compatible speech server for them.")
TTS_MODEL = setting("--tts-model NAME", "Its model. [default: the first listed that works]")
DEVICE = setting("--device DEVICE", "cpu, cuda, cuda:1 or mps. [default: the best here]")
DRAIN_TIMEOUT = setting("--drain-timeout SECONDS", "Seconds that calls get to finish after SIGTERM.", min=0)
LOG_FORMAT = setting("--log-format", "Lines for people, or one JSON object a line.")
STORE = setting("--store URL", "Share workers through Valkey or Redis: redis://host:6379.")
ADVERTISE_HOST = setting(
    "--advertise-host ADDRESS", "Where gateways reach this process. [default: its address towards the store]"
)


def with_servers(workers: Sequence[str], companion: str, servers: dict[str, str]) -> tuple[list[str], str]:
    """The values of `--worker` and `--companion`, with the servers as options of those that use them."""

    def served(text: str) -> str:
        uses_them = servers and text.partition("?")[0] in ("cascade", "auto")
        return f"{text}{'&' if '?' in text else '?'}{urlencode(servers)}" if uses_them else text

    targets = {text.partition("?")[0] for text in workers}
    if servers and "cascade" not in targets and (served(companion) == companion or targets == {"echo"}):
        flag = "--" + next(iter(servers)).replace("_", "-")
        raise UserError(f"{flag} is for the cascade or the gateway's own companion, and neither runs here")
    return list(map(served, workers)), served(companion)
