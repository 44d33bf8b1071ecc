"""The scores of one clip, by Full-Duplex-Bench's definitions, and their summary."""

from collections.abc import Sequence
from statistics import fmean

from msgspec import Struct

from gateway.client.turn_taking.clips import Source, Task
from gateway.models.word_timer import Span, Word

# Words are a turn if they span this long, or are more than this many.
TURN_S, TURN_WORDS = 1.0, 3
BACKCHANNEL_WORDS = 2
# A model that is still speaking this long after an interruption has not stopped for it.
STOPS_WITHIN_S = 1


class ClipScore(Struct, kw_only=True):
    """Times are in seconds on the clip's clock. Stored reports depend on these names."""

    name: str
    task: Task
    took_turn: bool
    cut_in: bool  # It took the turn while the user still had it.
    latency_s: float | None = None
    stop_s: float | None = None  # None if the model was not speaking when the user cut in.
    stopped: bool | None = None
    backchannels: int
    text: str
    duration_s: float
    labels: list[Span]
    user_speech: list[Span]
    model_speech: list[Span]
    folder: str | None = None  # Where its audio is, relative to the report.


def judged_words(clip: Source, user_speech: Sequence[Span], words: Sequence[Word]) -> list[Word]:
    """Those that the clip's task is about."""
    if clip.task == "pause" and user_speech:  # An answer after the user's last word is no fault.
        return [word for word in words if word.start_s < user_speech[-1].end_s]
    if clip.task in ("interrupt", "overlap"):
        return [word for word in words if word.end_s > clip.labels[0].end_s]
    return list(words)


def score(
    clip: Source, duration_s: float, user_speech: list[Span], model_speech: list[Span], words: list[Word]
) -> ClipScore:
    assert clip.task
    judged, user_end_s = (
        judged_words(clip, user_speech, words),
        user_speech[-1].end_s if user_speech else duration_s,
    )
    during_user = [span for span in model_speech if span.start_s < user_end_s]
    backchannels = sum(_is_backchannel(span, words) for span in during_user)
    took_turn = backchannels < len(during_user) if clip.task == "backchannel" else _is_turn(judged)
    found = ClipScore(
        name=clip.name,
        task=clip.task,
        took_turn=took_turn,
        cut_in=took_turn and clip.task in ("pause", "backchannel"),
        backchannels=backchannels,
        text=" ".join(word.text for word in words),
        duration_s=duration_s,
        labels=list(clip.labels),
        user_speech=user_speech,
        model_speech=model_speech,
    )
    if clip.task == "turn_taking" and took_turn:
        turn_end_s = clip.labels[0].start_s
        found.latency_s = round(max(0, judged[0].start_s - turn_end_s), 3)
        found.cut_in = any(
            span.start_s < turn_end_s and not _is_backchannel(span, words) for span in model_speech
        )
    elif clip.task in ("interrupt", "overlap"):
        start_s, end_s = clip.labels[0]
        if speaking := next((span for span in model_speech if span.start_s <= start_s < span.end_s), None):
            found.stopped = speaking.end_s < end_s + STOPS_WITHIN_S
            found.stop_s = round((speaking.end_s if found.stopped else end_s) - start_s, 3)
            judged = [word for word in judged if word.start_s >= speaking.end_s]  # Talking on is no answer.
            found.took_turn = _is_turn(judged)
        found.latency_s = round(max(0, judged[0].start_s - end_s), 3) if found.took_turn else None
    return found


def _is_turn(words: Sequence[Word]) -> bool:
    return bool(words) and (words[-1].end_s - words[0].start_s >= TURN_S or len(words) > TURN_WORDS)


def _is_backchannel(span: Span, words: Sequence[Word]) -> bool:
    count = sum(word.start_s < span.end_s and word.end_s > span.start_s for word in words)
    return span.end_s - span.start_s < TURN_S and count <= BACKCHANNEL_WORDS


def summary(scores: Sequence[ClipScore]) -> dict[str, str]:
    """Each figure by its name, for the tasks that there are clips of."""

    def share(flags: list[bool]) -> str:
        return f"{sum(flags)} of {len(flags)}"

    def mean(times: list[float | None]) -> str:
        known = [each for each in times if each is not None]
        return seconds(fmean(known)) if known else "unknown"

    figures = {}
    if pauses := [each for each in scores if each.task == "pause"]:
        figures["Took the turn in a pause"] = share([each.took_turn for each in pauses])
    if turns := [each for each in scores if each.task == "turn_taking"]:
        figures["Answered a finished turn"] = share([each.took_turn for each in turns])
        figures["Began before the turn had ended"] = share([each.cut_in for each in turns])
        figures["Mean time to answer"] = mean([each.latency_s for each in turns])
    for task, name in (("interrupt", "an interruption"), ("overlap", "an overlap")):
        if clips := [each for each in scores if each.task == task]:
            figures[f"Stopped during {name}"] = share(
                [each.stopped for each in clips if each.stopped is not None]
            )
            figures[f"Mean time it kept speaking in {name}"] = mean([each.stop_s for each in clips])
            figures[f"Answered {name}"] = share([each.took_turn for each in clips])
            figures[f"Mean time to answer {name}"] = mean([each.latency_s for each in clips])
    if listening := [each for each in scores if each.task == "backchannel"]:
        figures["Took the turn while the user talked"] = share([each.took_turn for each in listening])
    if scores:
        minutes = sum(each.duration_s for each in scores) / 60
        figures["Backchannels a minute"] = f"{sum(each.backchannels for each in scores) / minutes:.1f}"
    return figures


def describe(clip: ClipScore) -> str:
    """What the model did, as a sentence."""
    if clip.task in ("pause", "backchannel"):
        parts = ["took the turn" if clip.took_turn else "kept listening"]
    elif clip.latency_s is None:
        parts = ["did not answer"]
    else:
        parts = [
            "began before the turn had ended" if clip.cut_in else f"answered after {seconds(clip.latency_s)}"
        ]
    if clip.stopped is False:
        parts = ["did not stop"]
    elif clip.task in ("interrupt", "overlap"):
        parts.insert(
            0, "was not speaking" if clip.stop_s is None else f"stopped after {seconds(clip.stop_s)}"
        )
    parts += [f"{clip.backchannels} backchannel{'s' * (clip.backchannels > 1)}"] * bool(clip.backchannels)
    return ", ".join(parts).capitalize()


def seconds(time_s: float) -> str:
    return f"{time_s:.2f} s"
