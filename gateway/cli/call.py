import itertools
import math
import wave
from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import cache
from pathlib import Path
from typing import Annotated, Literal

import httpx
import typer
import uvloop

from duplex.timeline import RATE
from duplex_codecs.live import read_live
from gateway.base.errors import UserError
from gateway.cli.terminal import API_KEY, TRANSPORT, URL, check_output, plain
from gateway.client.caller import Caller
from gateway.client.dialects import OpenAIClientDialect
from gateway.client.recorded_tools import RecordedTools, recorded_results
from gateway.client.script import media_script, read_script, with_instructions
from gateway.client.transport import REPLY_RATE, Transport, websocket_transport
from gateway.client.webrtc import webrtc_transport
from gateway.recording.reader import is_recording


def call(
    file: Annotated[str, typer.Argument(help="A video, an audio file, a recording, or a live source's URL.")],
    url: Annotated[str, URL] = "ws://127.0.0.1:8000",
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the model's speech to this WAV file.")
    ] = None,
    transport: Annotated[Literal["ws", "webrtc"], TRANSPORT] = "ws",
    api_key: Annotated[str | None, API_KEY] = None,
    text: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="A question to type after a file, or before a live source."),
    ] = None,
    instructions: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The model's instructions.")
    ] = None,
    duration: Annotated[
        float | None, typer.Option(metavar="SECONDS", min=0, help="Send only this much of it.")
    ] = None,
    fast: Annotated[bool, typer.Option("--fast", help="Send as fast as the gateway reads.")] = False,
) -> None:
    """Play a file or a live source into a gateway and print the conversation."""
    if fast and transport == "webrtc":
        raise UserError("WebRTC runs in real time; leave out --fast or use --transport ws")
    path, is_live = Path(file), "://" in file
    check_output(out, path)
    script = media_script(read_live(file, RATE)) if is_live else read_script(path)
    first = list(itertools.islice(script, 1))  # An unreadable file fails before it takes a slot.
    steps = itertools.takewhile(
        lambda step: step.due_s <= (duration or math.inf),
        with_instructions(itertools.chain(first, script), instructions),
    )
    ends_turn = is_live or not is_recording(path)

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
            caller = Caller(
                connection, _show, write, RecordedTools({} if is_live else recorded_results(path))
            )
            await caller.run(
                steps,
                text,
                real_time=not fast,
                ends_turn=ends_turn,
                asks_first=is_live,
            )
            write(b"")  # A silent model still gives a file.
        if not caller.replies:
            _show("warning", "The model said nothing. If the file has no speech, ask with --text.")

    uvloop.run(run())


def _wav_writer(path: Path, stack: AsyncExitStack) -> Callable[[bytes], None]:
    @cache  # Opened at the first audio, so that a refused call leaves an earlier file as it was.
    def opened() -> wave.Wave_write:
        wav = stack.enter_context(wave.open(stack.enter_context(path.open("wb")), "wb"))  # noqa: SIM115
        wav.setparams((1, 2, REPLY_RATE, 0, "NONE", ""))
        return wav

    return lambda pcm: opened().writeframes(pcm)


def _show(who: str, text: str) -> None:
    typer.echo(f"{who}: {plain(text)}", err=who not in ("you", "model"))
