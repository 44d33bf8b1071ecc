"""Pairs the turns of two runs, and judges what has changed."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from gateway.base.errors import UserError
from gateway.client.loadtest.transcript import CallTurns, Turn, recorded_turns
from gateway.recording.reader import is_recording

PERCENTILES = (50, 95)
FIGURES = ("changed_answers", "changed_tools", *(f"slower.p{each}" for each in PERCENTILES))
# A new prompt is meant to change the wording, but seldom what the model does.
DEFAULT_THRESHOLDS = {"changed_tools": 0.0}


class _Report(msgspec.Struct):
    calls: list[CallTurns]


class Run:
    def __init__(self, path: Path) -> None:
        self.name = path.name
        try:
            calls = (
                [recorded_turns(path)]
                if is_recording(path)
                else msgspec.json.decode(path.read_text("utf-8-sig"), type=_Report).calls
            )
        except (ValueError, RecursionError) as error:
            raise UserError(
                f"{path} is neither a recording nor a UTF-8 report of this release's replay --json ({error})"
            ) from error
        self.calls: dict[str, CallTurns] = {}  # The first session of each input.
        for call in calls:
            self.calls.setdefault(call.input, call)
        self.first_audio_ms = [
            t.first_audio_ms for c in calls for t in c.turns if t.first_audio_ms is not None
        ]

    def percentile(self, share: int) -> float | None:
        return float(np.percentile(self.first_audio_ms, share)) if self.first_audio_ms else None


class Pair(NamedTuple):
    source: str
    number: int
    before: Turn
    after: Turn

    @property
    def answer_changed(self) -> bool:
        return self.before.answer.split() != self.after.answer.split()

    @property
    def tools_changed(self) -> bool:
        before, after = ([(use.name, use.arguments) for use in t.tools] for t in (self.before, self.after))
        return before != after

    @property
    def marks(self) -> list[str]:
        return ["answer changed"] * self.answer_changed + ["tools changed"] * self.tools_changed


@dataclass
class Comparison:
    before: Run
    after: Run
    thresholds: dict[str, float]

    def __post_init__(self) -> None:
        for one, other in ((self.before, self.after), (self.after, self.before)):
            if lone := [call.source for key, call in one.calls.items() if key not in other.calls]:
                raise UserError(
                    f"these are not of the same calls: {one.name} has {', '.join(lone[:5])}, and "
                    f"{other.name} has no call with the same audio and text. "
                    "Replay the same files, with the same --duration"
                )
        self.pairs = [
            Pair(call.source, number, *turns)
            for key, call in self.before.calls.items()
            for number, turns in enumerate(_aligned(call.turns, self.after.calls[key].turns), 1)
        ]
        self.figures: dict[str, float | None] = {
            "changed_answers": sum(pair.answer_changed for pair in self.pairs),
            "changed_tools": sum(pair.tools_changed for pair in self.pairs),
        }
        for share in PERCENTILES:
            old, new = self.before.percentile(share), self.after.percentile(share)
            self.figures[f"slower.p{share}"] = None if old is None or new is None else round(new - old)

    @property
    def broken(self) -> list[str]:
        return [
            f"Threshold broken: {name} is {'unknown' if figure is None else f'{figure:g}, over {most:g}'}."
            for name, most in self.thresholds.items()
            if (figure := self.figures[name]) is None or figure > most
        ]

    @property
    def findings(self) -> list[str]:
        changed = "the answer changed in {changed_answers}, and the tool calls in {changed_tools}"
        return [f"Turns compared: {len(self.pairs)}; {changed.format(**self.figures)}.", *self.broken]

    @property
    def latency_rows(self) -> list[list[str]]:
        return [
            [run.name, *(in_ms(run.percentile(share)) for share in PERCENTILES), str(len(run.first_audio_ms))]
            for run in (self.before, self.after)
        ]


def parse_thresholds(texts: Sequence[str]) -> dict[str, float]:
    thresholds = dict(DEFAULT_THRESHOLDS)
    for text in texts:
        name, _, most = text.partition("=")
        if name not in FIGURES or not re.fullmatch(r"-?\d+(\.\d+)?", most):
            raise UserError(f"--threshold {text}: give NAME=MOST, where NAME is one of {', '.join(FIGURES)}")
        thresholds[name] = float(most)
    return thresholds


def in_ms(ms: float | None) -> str:
    return "unknown" if ms is None else f"{ms:,.0f} ms"


def tool_lines(turn: Turn) -> list[str]:
    return [
        f"{use.name}({use.arguments}){', not in the recording' * (not use.recorded)}" for use in turn.tools
    ]


def _aligned(before: list[Turn], after: list[Turn]) -> Iterator[tuple[Turn, Turn]]:
    """By what was said, so that one turn which a run split or missed does not shift all the others."""
    matcher = SequenceMatcher(None, [t.said for t in before], [t.said for t in after], autojunk=False)
    for _, start, end, other_start, other_end in matcher.get_opcodes():
        yield from zip_longest(before[start:end], after[other_start:other_end], fillvalue=Turn())
