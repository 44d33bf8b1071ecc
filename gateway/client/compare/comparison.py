"""Pairs the turns of two runs, and judges what has changed."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from gateway.base.errors import UserError
from gateway.client.compare.alignment import paired_calls, paired_turns
from gateway.client.compare.run import Run
from gateway.client.loadtest.transcript import Turn
from gateway.client.turn_taking.scores import ClipScore, summary

PERCENTILES = (50, 95)
CLIP_FIGURES = ("more_takeovers", "more_missed_turns", "more_missed_stops")
FIGURES = (
    "changed_answers",
    "changed_tools",
    *(f"slower.p{each}" for each in PERCENTILES),
    *CLIP_FIGURES,
    "slower_answers",
    "slower_stops",
)
# A new prompt or checkpoint is meant to change the wording, but seldom what the model does.
DEFAULT_THRESHOLDS = dict.fromkeys(("changed_tools", *CLIP_FIGURES), 0.0)


class ClipPair(NamedTuple):
    before: ClipScore
    after: ClipScore

    @property
    def changes(self) -> dict[str, int]:
        """By each figure, 1 if this clip has got worse, and -1 if better."""
        return {name: new - old for name, old, new in zip(CLIP_FIGURES, *map(_faults, self), strict=True)}

    @property
    def marks(self) -> list[str]:
        return ["worse"] * (1 in self.changes.values()) + ["better"] * (-1 in self.changes.values())


def _faults(clip: ClipScore) -> tuple[bool, bool, bool]:
    """Overlaps are not judged, because the right reaction depends on their data set."""
    missed_turn = clip.task in ("turn_taking", "interrupt") and not clip.took_turn
    return clip.cut_in, missed_turn, clip.task == "interrupt" and clip.stopped is False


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
        self.pairs = [
            Pair(call.source, number, *turns)
            for call, other in paired_calls(self.before, self.after)
            for number, turns in enumerate(paired_turns(call.turns, other.turns), 1)
        ]
        self.clips = [
            ClipPair(clip, self.after.clips[name])
            for name, clip in self.before.clips.items()
            if name in self.after.clips
        ]
        self.figures: dict[str, float | None] = {
            "changed_answers": sum(pair.answer_changed for pair in self.pairs),
            "changed_tools": sum(pair.tools_changed for pair in self.pairs),
        }
        for share in PERCENTILES:
            old, new = self.before.percentile(share), self.after.percentile(share)
            self.figures[f"slower.p{share}"] = None if old is None or new is None else round(new - old)
        self.figures |= {name: sum(pair.changes[name] for pair in self.clips) for name in CLIP_FIGURES}
        for name, field in (("slower_answers", "latency_s"), ("slower_stops", "stop_s")):
            # Cutting in is not a fast answer.
            times = [
                [getattr(clip, field) for clip in pair]
                for pair in self.clips
                if not any(clip.cut_in for clip in pair)
            ]
            growths = [new - old for old, new in times if None not in (old, new)]
            self.figures[name] = round(1000 * fmean(growths)) if growths else None

    @property
    def broken(self) -> list[str]:
        faults = [*self.before.faults, *self.after.faults]
        if not (self.pairs or self.clips):
            faults.append("There is nothing to compare: neither run has a turn.")
        if unscored := self.before.clips.keys() ^ self.after.clips.keys():
            faults.append(f"Only one run has scores for {', '.join(sorted(unscored)[:5])}.")
        return faults + [
            f"Threshold broken: {name} is {'unknown' if figure is None else f'{figure:g}, over {most:g}'}."
            for name, most in self.thresholds.items()
            if (figure := self.figures[name]) is None or figure > most
        ]

    @property
    def findings(self) -> list[str]:
        changed = "the answer changed in {changed_answers}, and the tool calls in {changed_tools}"
        lines = [f"Turns compared: {len(self.pairs)}; {changed.format(**self.figures)}."]
        if self.clips:
            worse, better = (sum(mark in pair.marks for pair in self.clips) for mark in ("worse", "better"))
            outcome = f"{self.after.name} takes turns worse in {worse}, and better in {better}"
            lines = [f"Clips compared: {len(self.clips)}; {outcome}."]
        return [*lines, *self.broken, *self.before.warnings, *self.after.warnings]

    @property
    def score_rows(self) -> list[list[str]]:
        before, after = (summary([pair[side] for pair in self.clips]) for side in (0, 1))
        return [[name, figure, after.get(name, "unknown")] for name, figure in before.items()]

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
