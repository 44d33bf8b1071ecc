"""One side of a comparison: a report of `replay --json`, or a recording."""

from pathlib import Path

import msgspec
import numpy as np

from gateway.base.errors import UserError
from gateway.client.loadtest.transcript import CallTurns, recorded_turns
from gateway.client.turn_taking.scores import ClipScore
from gateway.recording.reader import is_recording


class _Report(msgspec.Struct):
    """Only `calls` is in the reports of every release."""

    calls: list[CallTurns]
    clips: list[ClipScore] = []
    broken: list[str] = []
    sessions_failed: int = 0
    stopped_early: bool = False
    first_warnings: dict[str, str] = {}


class Run:
    def __init__(self, path: Path, name: str | None = None) -> None:
        self.name, self._path = name or path.name, path
        try:
            self._report = report = (
                _Report([recorded_turns(path)])
                if is_recording(path)
                else msgspec.json.decode(path.read_text("utf-8-sig"), type=_Report)
            )
        except (ValueError, RecursionError) as error:
            raise UserError(
                f"{path} is neither a recording nor a UTF-8 report of replay --json ({error})"
            ) from error
        self.calls: dict[str, CallTurns] = {}  # The first session of each file.
        for call in report.calls:
            # Early reports gave files in different folders the same name.
            is_namesake = call.source in self.calls and self.calls[call.source].input != call.input
            self.calls.setdefault(call.source + call.input * is_namesake, call)
        self.clips = {clip.name: clip for clip in report.clips}
        self.first_audio_ms = [
            turn.first_audio_ms
            for call in report.calls
            for turn in call.turns
            if turn.first_audio_ms is not None
        ]

    def percentile(self, share: int) -> float | None:
        return float(np.percentile(self.first_audio_ms, share)) if self.first_audio_ms else None

    def folder_of(self, clip: ClipScore) -> Path | None:
        return self._path.parent / clip.folder if clip.folder else None

    @property
    def faults(self) -> list[str]:
        """Why it is not a whole run. One that was only slow is still whole."""
        report = self._report
        broken = [
            text
            for text in report.broken
            if not text.startswith(("late_units", "sessions_")) and ".p" not in text
        ]
        faults = [f"{report.sessions_failed} of its sessions failed"] * bool(report.sessions_failed)
        faults += ["it was stopped early"] * report.stopped_early + broken
        return [f"{self.name} is not a complete run: {'; '.join(faults)}."] * bool(faults)

    @property
    def warnings(self) -> list[str]:
        return [
            f"{self.name} had the warning {code}: {text}"
            for code, text in self._report.first_warnings.items()
        ]


def read_runs(before: Path, after: Path) -> tuple[Run, Run]:
    """Files of the same name are told apart by their paths."""
    is_same = before.name == after.name
    return Run(before, str(before) if is_same else None), Run(after, str(after) if is_same else None)
