"""Finds the files that a command was given, and reads the labels of those that are clips."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import msgspec

from gateway.base.errors import UserError
from gateway.models.word_timer import Span

Task = Literal["pause", "turn_taking", "interrupt", "overlap", "backchannel"]
LABEL_FILES: dict[str, Task] = {
    "pause.json": "pause",
    "turn_taking.json": "turn_taking",
    "interrupt.json": "interrupt",
    "metadata.json": "overlap",
}
INPUT = "input.wav"
MEDIA = (
    ".wav",
    ".flac",
    ".mp3",
    ".ogg",
    ".opus",
    ".m4a",
    ".aac",
    ".aiff",
    ".mp4",
    ".mov",
    ".mkv",
    ".webm",
    ".avi",
)

_Seconds = Annotated[float, msgspec.Meta(ge=0)]


class _Label(msgspec.Struct):
    timestamp: tuple[_Seconds, _Seconds]


class _Metadata(msgspec.Struct):
    timestamps: tuple[_Seconds, _Seconds]


class Source(NamedTuple):
    """A file to play. One that has a `task` is a clip, and is scored."""

    name: str
    path: Path
    task: Task | None = None
    labels: tuple[Span, ...] = ()
    label_file: Path | None = None


def find_sources(paths: Sequence[Path]) -> list[Source]:
    """Each gets a name of its own, which is the same in every run over the same files."""
    paths = list(dict.fromkeys(Path(os.path.normpath(path.absolute())) for path in paths))
    counts, parent = Counter(path.name for path in paths), os.path.commonpath([path.parent for path in paths])
    sources: list[Source] = []
    for path in paths:
        name = path.name if counts[path.name] == 1 else path.relative_to(parent).as_posix()
        if not path.is_dir():
            sources.append(Source(name, path))
        elif found := list(_in_folder(path, f"{name}/" if len(paths) > 1 or (path / INPUT).exists() else "")):
            sources += found
        else:
            raise UserError(
                f"{path} holds no clips: no {INPUT} in any folder, no other media file and no recording"
            )
    ((name, count),) = Counter(source.name for source in sources).most_common(1)
    if count > 1:
        raise UserError(f"{count} clips have the name {name}; rename all but one")
    return sources


def _in_folder(folder: Path, prefix: str) -> Iterator[Source]:
    entries = sorted(
        (entry for entry in folder.iterdir() if not entry.name.startswith((".", "__MACOSX"))),
        key=lambda entry: (len(entry.name), entry.name),  # So 2 comes before 10.
    )
    by_name = {entry.name.lower(): entry for entry in entries}
    label_files = [by_name[name] for name in LABEL_FILES if name in by_name]
    if INPUT in by_name:
        yield _sample(prefix.rstrip("/"), by_name[INPUT], label_files)
        return
    if labelled := [file for file in label_files if file.name != "metadata.json"]:
        raise UserError(f"{labelled[0]} has no {INPUT} beside it")
    for entry in entries:
        if entry.is_dir():
            yield from _in_folder(entry, f"{prefix}{entry.name}/")
        elif entry.suffix.lower() in MEDIA:
            yield Source(prefix + entry.stem, entry, "backchannel")
        elif entry.suffix == ".mcap":
            yield Source(prefix + entry.name, entry)


def _sample(name: str, audio: Path, label_files: list[Path]) -> Source:
    if not label_files:
        return Source(name, audio, "backchannel")
    file, *others = label_files
    if others and others[0].name != "metadata.json":
        raise UserError(f"{audio.parent} has both {file.name} and {others[0].name}; a clip takes one label")
    task = LABEL_FILES[file.name.lower()]
    try:
        text = file.read_text("utf-8-sig")
        if task == "overlap":
            labels = [Span(*msgspec.json.decode(text, type=_Metadata, strict=False).timestamps)]
        else:
            labels = [
                Span(*each.timestamp) for each in msgspec.json.decode(text, type=list[_Label], strict=False)
            ]
        if not labels or any(label.end_s < label.start_s for label in labels):
            raise ValueError("it is empty, or a label ends before it starts")
    except ValueError as error:
        shape = '{"timestamps": [START, END]}' if task == "overlap" else '[{"timestamp": [START, END]}]'
        raise UserError(f"{file} must be UTF-8 JSON such as {shape}, in seconds: {error}") from error
    return Source(name, audio, task, tuple(labels), file)
