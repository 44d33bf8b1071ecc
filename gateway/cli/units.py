import itertools
import re
from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import replace

from duplex import Capabilities
from duplex.timeline import RATE
from duplex_codecs.pcm import to_wav
from gateway.base.errors import UserError
from gateway.calls.images import render
from gateway.cli.contact_sheet import ContactSheets
from gateway.cli.terminal import IMAGE_BUDGET, STACK_FRAMES, plain
from gateway.client.script import media_slices
from gateway.recording.reader import is_recording
from gateway.recording.slices import recorded_slices, recorded_slicing

_UNIT_FILE = re.compile(r"(\d{4,})\.(wav|base\.jpg|composite\.jpg)")


def units(
    file: Annotated[Path, typer.Argument(help="A video, an audio file or a recording.")],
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
    slices = (recorded_slices if recorded else media_slices)(file, stack_frames or usual_frames)
    sheets, count, second = ContactSheets(out), 0, b""
    for count, chosen in enumerate(slices, 1):
        if count == 1:
            _prepare(out, file)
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
        # A card shows a second, however short the model's units are.
        second += unit.pcm
        if chosen.closes_second:
            sheets.add(replace(unit, pcm=second))
            second = b""
    sheets.save()
    typer.echo(plain(f"{count} units and a contact sheet in {out}"))


def _prepare(out: Path, source: Path) -> None:
    """Clear away nothing but an earlier run: a contact sheet and an unbroken count from 0000."""
    out.mkdir(parents=True, exist_ok=True)
    numbers = {file: int(named[1]) for file in out.iterdir() if (named := _UNIT_FILE.fullmatch(file.name))}
    taken = set(numbers.values()) if (out / "contact-sheet.jpg").exists() else set()
    earlier_count = next(number for number in itertools.count() if number not in taken)
    for file, number in numbers.items():
        if number >= earlier_count or file.samefile(source):
            raise UserError(f"{file} has a name that a unit could take; choose another folder for --out")
    for stale in (*numbers, *out.glob("contact-sheet-[0-9]*.jpg")):
        stale.unlink()
