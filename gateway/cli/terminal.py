"""What the commands share: options that are also variables, signals, and printing other people's text."""

import asyncio
import re
import signal
from typing import Any

import typer


def setting(flag: str, description: str, **options: Any) -> Any:
    """An option that can also be given as DUPLEX_FLAG in the environment."""
    variable = "DUPLEX_" + flag.removeprefix("--").upper().replace("-", "_")
    return typer.Option(flag, help=description, envvar=variable, **options)


def plain(text: str) -> str:
    """One line that cannot steer the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]+", " ", text)


def signals() -> "asyncio.Queue[signal.Signals]":
    """From now on, SIGINT and SIGTERM arrive in the queue."""
    received: asyncio.Queue[signal.Signals] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, received.put_nowait, number)
    return received


STACK_FRAMES = setting("--stack-frames", "Frames per unit: a base and the composite's cells.", min=1, max=30)
IMAGE_BUDGET = setting(
    "--image-budget",
    "Pixels in a base frame; twice that in a composite. 0 keeps sizes. [default: the model's]",
    min=0,
)
