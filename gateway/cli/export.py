from pathlib import Path
from typing import Annotated

import typer

from duplex_codecs import MediaError
from gateway.base.errors import UserError
from gateway.cli.terminal import WORD_MODEL, check_output, plain
from gateway.models.word_timer import DEFAULT_MODEL, WordTimer
from gateway.recording import dataset
from gateway.recording.timeline import read_call
from gateway.recording.video import write_video
from gateway.recording.voice import AUDIO_RATE, write_wav


def export(
    recording: Annotated[
        Path, typer.Argument(help="A file written by `serve --record`, or a folder of them.")
    ],
    out: Annotated[
        Path, typer.Option(metavar="PATH", help="An .mp4 or .wav file, or a folder for a data set.")
    ],
    font: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="For the captions. [default: DejaVu Sans, Noto Sans or Arial]"),
    ] = None,
    frames: Annotated[
        bool, typer.Option("--frames", help="Put the camera's frames in the data set.")
    ] = False,
    word_model: Annotated[str, WORD_MODEL] = DEFAULT_MODEL,
) -> None:
    """Turn recordings into a video, a stereo WAV or a training set."""
    kind = out.suffix.lower()
    is_dataset = kind not in (".mp4", ".wav") and (recording.is_dir() or out.is_dir() or not kind)
    if font and kind != ".mp4":
        raise UserError("--font is for an .mp4")
    if is_dataset:
        raise typer.Exit(not _write_dataset(recording, out, word_model, frames))
    check_output(out, recording)
    if kind not in (".mp4", ".wav") or recording.is_dir():
        raise UserError(
            f"--out {out}: name an .mp4 or .wav file for one recording, or a folder for a data set"
        )
    if frames:
        raise UserError("--frames is for a data set; give --out a folder")
    with read_call(recording) as call:
        if kind == ".wav":
            write_wav(out, (call.model, call.user), call.duration_s)
        else:
            write_video(call, out, font)
        typer.echo(plain(f"{call.duration_s:.1f} s of {'audio' if kind == '.wav' else 'video'} in {out}"))


def _write_dataset(source: Path, out: Path, word_model: str, with_frames: bool) -> bool:
    """Returns whether every recording is in it. One that cannot be read costs only itself."""
    paths = sorted(source.rglob("[!.]*.mcap")) if source.is_dir() else [source.resolve(strict=True)]
    if not paths:
        raise UserError(f"{source} holds no .mcap recordings")
    if out.exists() and any(out.iterdir()) and not (out / dataset.INDEX).exists():
        raise UserError(f"{out} holds other files; name a new folder, or that of an earlier export")
    timer, lines, total_s = WordTimer(word_model, AUDIO_RATE), [], 0.0
    out.mkdir(parents=True, exist_ok=True)
    with (out / dataset.INDEX).open("w") as index:
        for path in paths:
            name = "-".join(path.relative_to(source).parts) if source.is_dir() else path.name
            try:
                with read_call(path) as call:
                    if not call.duration_s:
                        typer.echo(plain(f"{name} has no audio, and is left out"), err=True)
                        continue
                    lines.append(
                        dataset.write_call(call, (out / name).with_suffix(".wav"), timer, with_frames)
                    )
                    print(lines[-1], file=index, flush=True)
                    total_s += call.duration_s
            except (MediaError, UserError, PermissionError) as error:
                typer.echo(f"error: {plain(str(error))}", err=True)
    typer.echo(
        plain(
            f"{len(lines)} of {len(paths)} calls, {total_s:.1f} s in all, are listed in {out / dataset.INDEX}"
        )
    )
    return len(lines) == len(paths)
