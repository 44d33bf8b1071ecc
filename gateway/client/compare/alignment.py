"""Pairs the calls of two runs, their turns, and the words of two answers."""

import re
from collections import defaultdict
from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import zip_longest

from gateway.base.errors import UserError
from gateway.client.compare.run import Run
from gateway.client.loadtest.transcript import CallTurns, Turn

# Turns are matched this many at a time, because the matcher's time grows with the square of that.
WINDOW = 24


def paired_calls(before: Run, after: Run) -> Iterator[tuple[CallTurns, CallTurns]]:
    """Calls that were sent the same input. Where several were, their names decide."""
    unpaired: defaultdict[str, dict[str, CallTurns]] = defaultdict(dict)
    for name, call in after.calls.items():
        unpaired[call.input][name] = call
    lone = []
    for name, call in before.calls.items():
        alike = unpaired[call.input]
        names = [name] if name in alike else [other for other in alike if other not in before.calls]
        if found := [
            other
            for other in names
            if call.span == alike[other].span or None in (call.span, alike[other].span)
        ]:
            yield call, alike.pop(found[0])
        else:
            lone.append(call.source)
    left = [call.source for alike in unpaired.values() for call in alike.values()]
    if lone or left:
        one, other = (before, after) if lone else (after, before)
        raise UserError(
            f"these are not of the same calls: {one.name} has {', '.join((lone or left)[:5])}, and "
            f"{other.name} has no call with the same audio and text. "
            "Replay the same files, with the same --duration"
        )


def paired_turns(before: list[Turn], after: list[Turn]) -> Iterator[tuple[Turn, Turn]]:
    """By what was said, so that one turn which a run split or missed does not shift all the others."""
    at = other_at = 0
    while at < len(before) and other_at < len(after):
        skipped = other_skipped = 1
        if before[at].said != after[other_at].said:
            said = [turn.said for turn in before[at : at + WINDOW]]
            other_said = [turn.said for turn in after[other_at : other_at + WINDOW]]
            skipped, other_skipped, size = SequenceMatcher(
                None, said, other_said, False
            ).get_matching_blocks()[0]
            if not size:
                skipped = other_skipped = min(skipped, other_skipped)
        pieces = before[at : at + skipped], after[other_at : other_at + other_skipped]
        yield from zip_longest(*pieces, fillvalue=Turn())
        at, other_at = at + skipped, other_at + other_skipped
    yield from zip_longest(before[at:], after[other_at:], fillvalue=Turn())


def marked_words(text: str, other: str) -> Iterator[tuple[str, bool]]:
    """The pieces of `text`, each with whether `other` lacks it."""
    # Scripts that are written without spaces are compared by character.
    words, others = (
        re.findall(r"\s*(?:[^\s\u0e00-\u0eff\u3000-\u9fff]+|\S)", each.strip()) for each in (text, other)
    )
    matcher = SequenceMatcher(
        None, [word.strip() for word in words], [word.strip() for word in others], autojunk=len(others) > 2000
    )
    for kind, start, end, _, _ in matcher.get_opcodes():
        if piece := "".join(words[start:end]):
            yield piece[: -len(piece.lstrip())], False
            yield piece.lstrip(), kind != "equal"
