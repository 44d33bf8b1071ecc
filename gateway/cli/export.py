from pathlib import Path
from typing import Annotated

import typer

from gateway.cli.terminal import check_output, plain
from gateway.recording import export as video


def export(
    recording: Annotated[Path, typer.Argument(help="A file written by `serve --record`.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The MP4 file to write.")],
    font: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="For the captions. [default: DejaVu Sans, Noto Sans or Arial]"),
    ] = None,
) -> None:
    """Turn a recording into a video with both voices and captions."""
    check_output(out, recording)
    typer.echo(plain(f"{video.export(recording, out, font):.1f} s of video in {out}"))
