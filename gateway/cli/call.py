import itertools
import wave
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer
import uvloop

from gateway.cli.terminal import plain
from gateway.client.caller import REPLY_RATE, Caller
from gateway.client.line import websocket_line
from gateway.client.script import media_script


def call(
    file: Annotated[Path, typer.Argument(help="A video, a sound file or a recording.")],
    url: Annotated[str, typer.Option(help="The gateway.")] = "ws://127.0.0.1:8000",
    out: Annotated[Path | None, typer.Option(help="Write the model's speech to this WAV file.")] = None,
    text: Annotated[str | None, typer.Option(help="A question to type once the file has played.")] = None,
    instructions: Annotated[str | None, typer.Option(help="The model's instructions.")] = None,
    fast: Annotated[bool, typer.Option("--fast", help="Send as fast as the gateway reads.")] = False,
) -> None:
    """Play a file into a gateway and print the conversation."""
    script = media_script(file)
    steps = itertools.chain([next(script)], script)  # An unreadable file fails before it takes a slot.

    async def run() -> None:
        async with websocket_line(url, None) as line:
            with ExitStack() as files:
                wav = (
                    files.enter_context(wave.open(files.enter_context(out.open("wb")), "wb")) if out else None
                )
                if wav:
                    wav.setparams((1, 2, REPLY_RATE, 0, "NONE", ""))
                caller = Caller(line, _show, wav.writeframes if wav else lambda _: None)
                await caller.run(steps, {"instructions": instructions}, text, real_time=not fast)
        if not caller.replies:
            _show("warning", "The model said nothing. If the file has no speech, ask with --text.")

    uvloop.run(run())


def _show(who: str, text: str) -> None:
    typer.echo(f"{who}: {plain(text)}", err=who not in ("you", "model"))
