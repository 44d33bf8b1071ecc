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
from gateway.cli.replay import replay
from gateway.cli.terminal import API_KEY, MODEL, TRANSPORT, URL, WORD_MODEL, check_output, plain
from gateway.client.caller import Caller
from gateway.client.dialects import OpenAIClientDialect
from gateway.client.recorded_tools import RecordedTools, recorded_results
from gateway.client.script import media_script, read_script, with_instructions
from gateway.client.transport import REPLY_RATE, Transport, websocket_transport, with_model
from gateway.client.webrtc import webrtc_transport
from gateway.models.word_timer import DEFAULT_MODEL
from gateway.recording.reader import is_recording


def call(
    file: Annotated[
        str, typer.Argument(help="A media file, a recording, a live source's URL, or a folder of clips.")
    ],
    url: Annotated[str, URL] = "ws://127.0.0.1:8000",
    out: Annotated[
        Path | None,
        typer.Option(metavar="PATH", help="A WAV file for the model's speech; for clips, a folder."),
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
    model: Annotated[str | None, MODEL] = None,
    word_model: Annotated[str, WORD_MODEL] = DEFAULT_MODEL,
) -> None:
    """Play a file or a live source into a gateway and print the conversation."""
    if fast and transport == "webrtc":
        raise UserError("WebRTC runs in real time; leave out --fast or use --transport ws")
    path, is_live = Path(file), "://" in file
    if path.is_dir():
        if text or duration or fast:
            raise UserError(
                "clips are scored whole and in real time; leave out --text, --duration and --fast"
            )
        replay(
            [path],
            url,
            api_key,
            transport,
            instructions=instructions,
            model=model,
            out=out,
            word_model=word_model,
        )
    check_output(out, path)
    url = with_model(url, model)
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
