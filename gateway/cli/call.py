import itertools
import wave
from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import cache
from pathlib import Path
from typing import Annotated, Literal

import httpx
import typer
import uvloop

from gateway.base.errors import UserError
from gateway.cli.terminal import API_KEY, TRANSPORT, URL, check_output, plain
from gateway.client.caller import Caller
from gateway.client.dialects import OpenAIClientDialect
from gateway.client.script import read_script
from gateway.client.transport import REPLY_RATE, Transport, websocket_transport
from gateway.client.webrtc import webrtc_transport
from gateway.recording.reader import is_recording


def call(
    file: Annotated[Path, typer.Argument(help="A video, a sound file or a recording.")],
    url: Annotated[str, URL] = "ws://127.0.0.1:8000",
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the model's speech to this WAV file.")
    ] = None,
    transport: Annotated[Literal["ws", "webrtc"], TRANSPORT] = "ws",
    api_key: Annotated[str | None, API_KEY] = None,
    text: Annotated[
        str | None, typer.Option(metavar="TEXT", help="A question to type once the file has played.")
    ] = None,
    instructions: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The model's instructions.")
    ] = None,
    fast: Annotated[bool, typer.Option("--fast", help="Send as fast as the gateway reads.")] = False,
) -> None:
    """Play a file into a gateway and print the conversation."""
    if fast and transport == "webrtc":
        raise UserError("WebRTC runs in real time; leave out --fast or use --transport ws")
    check_output(out, file)
    script = read_script(file)
    steps = itertools.chain(
        list(itertools.islice(script, 1)), script
    )  # An unreadable file fails before it takes a slot.

    async def run() -> None:
        async with AsyncExitStack() as stack:
            connection: Transport
            if transport == "webrtc":
                http = await stack.enter_async_context(httpx.AsyncClient())
                connection = await stack.enter_async_context(webrtc_transport(url, api_key, http))
            else:
                connection = await stack.enter_async_context(
                    websocket_transport(url, api_key, OpenAIClientDialect())
                )
            write = _wav_writer(out, stack) if out else lambda _: None
            caller = Caller(connection, _show, write)
            await caller.run(
                steps,
                {"instructions": instructions},
                text,
                real_time=not fast,
                ends_turn=not is_recording(file),
            )
            write(b"")  # A silent model still gives a file.
        if not caller.replies:
            _show("warning", "The model said nothing. If the file has no speech, ask with --text.")

    uvloop.run(run())


def _wav_writer(path: Path, stack: AsyncExitStack) -> Callable[[bytes], None]:
    @cache  # Opened at the first sound, so that a refused call leaves an earlier file as it was.
    def opened() -> wave.Wave_write:
        wav = stack.enter_context(wave.open(stack.enter_context(path.open("wb")), "wb"))  # noqa: SIM115
        wav.setparams((1, 2, REPLY_RATE, 0, "NONE", ""))
        return wav

    return lambda pcm: opened().writeframes(pcm)


def _show(who: str, text: str) -> None:
    typer.echo(f"{who}: {plain(text)}", err=who not in ("you", "model"))
