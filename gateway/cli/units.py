from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from duplex import Capabilities, Slice, Slicer
from duplex.timeline import RATE
from duplex_codecs.files import Sound, read_media
from duplex_codecs.pcm import to_wav
from gateway.cli.contact_sheet import ContactSheets
from gateway.cli.terminal import IMAGE_BUDGET, STACK_FRAMES, plain
from gateway.recording.reader import is_recording
from gateway.recording.slices import recorded_slices, recorded_slicing
from gateway.render import render

_OUR_FILES = (
    "contact-sheet*.jpg",
    *(f"[0-9][0-9][0-9][0-9].{end}" for end in ("wav", "base.jpg", "composite.jpg")),
)


def units(
    file: Annotated[Path, typer.Argument(help="A video, a sound file or a recording.")],
    out: Annotated[
        Path,
        typer.Option(metavar="FOLDER", help="Folder to write to. An earlier run's files in it are replaced."),
    ],
    stack_frames: Annotated[int | None, STACK_FRAMES] = None,
    image_budget: Annotated[int | None, IMAGE_BUDGET] = None,
) -> None:
    """Write what a model would get from a file."""
    recorded = is_recording(file)
    usual_frames, budget = recorded_slicing(file) if recorded else (5, Capabilities().image_budget)
    budget = budget if image_budget is None else image_budget
    slices = (recorded_slices if recorded else _slices)(file, stack_frames or usual_frames)
    sheets, count = ContactSheets(out), 0
    for count, chosen in enumerate(slices, 1):
        if count == 1:
            _prepare(out)
        unit, errors = render(chosen, budget)
        for error in errors:
            typer.echo(f"warning: unit {unit.index}: {error}", err=True)
        for ending, data in (
            ("wav", to_wav(unit.pcm, RATE)),
            ("base.jpg", unit.base),
            ("composite.jpg", unit.composite),
        ):
            if data:
                (out / f"{unit.index:04}.{ending}").write_bytes(data)
        sheets.add(unit)
    sheets.save()
    typer.echo(plain(f"{count} units and a contact sheet in {out}"))


def _slices(file: Path, stack_frames: int) -> Iterator[Slice]:
    slicer = Slicer(stack_frames)
    for piece in read_media(file, RATE):
        if isinstance(piece, Sound):
            yield from slicer.add_audio(piece.pcm)
        else:
            slicer.add_frame(piece.picture, round(piece.time_s * RATE))
    yield from slicer.cut()


def _prepare(out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    if (out / "contact-sheet.jpg").exists():
        for pattern in _OUR_FILES:
            for stale in out.glob(pattern):
                stale.unlink()
