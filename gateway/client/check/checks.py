"""What is tried on a worker, and what to change when it fails."""

from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack
from pathlib import Path
from statistics import median
from typing import Literal, NamedTuple

from msgspec.structs import replace

from duplex.contract import Capabilities, Unit
from duplex.errors import CallError
from duplex.timeline import RATE
from gateway.calls.images import render
from gateway.client.check.scripted_call import ScriptedCall, Timing, scripted_call
from gateway.client.script import media_slices
from gateway.links.base import LinkError, WorkerEndpoint

# "What colour is the shape?", with a camera.
SAMPLE = Path(__file__).with_name("question.mp4")
SILENCE = bytes(2 * RATE)
UNIT_BUDGET_S = 1.0
# Quiet units: before the question, to be timed; after it, for the answer to start; after the interrupt.
TIMED_UNITS = 5
UNITS_TO_ANSWER = 6
UNITS_TO_STAY_QUIET = 3
MOST_SLOTS_TRIED = 8

_ADVICE = {
    "worker_busy": "Run the check while nobody else uses the server.",
    "upstream_timeout": "See the server's log: it may be loading, stuck or out of memory.",
    "upstream_refused": "See the server's log, and check that the URL's scheme names this kind of server.",
    "upstream_malformed": "Check that the URL's scheme names this kind of server.",
}
_TOO_SLOW = (
    "Use a faster GPU, or let fewer calls share it. Calls would fall behind, lose frames and then end."
)


class Finding(NamedTuple):
    verdict: Literal["ok", "failed", "unknown"]
    text: str
    advice: str = ""
    seconds: float | None = None


async def check_worker(
    backend: WorkerEndpoint, capabilities: Capabilities, slots: int
) -> AsyncIterator[Finding]:
    units = _sample_units(capabilities)
    findings: list[Finding] = []
    try:
        async with scripted_call(backend) as call:
            findings += await _converse(call, units)
    except (LinkError, CallError) as error:
        advice = _ADVICE.get(getattr(error, "code", ""), "See the server's log.")
        yield Finding("failed", f"The call failed: {getattr(error, 'cause', error)}.", advice)
        return
    yield Finding("ok", f"It opens a call in {1000 * call.opening_s:,.0f} ms.", seconds=call.opening_s)
    for finding in (*_speed(call.timings, capabilities), *findings):
        yield finding
    yield await _slots_free(backend, min(slots, MOST_SLOTS_TRIED), replace(units[0], pcm=SILENCE))


def _sample_units(capabilities: Capabilities) -> list[Unit]:
    slices = media_slices(SAMPLE, stack_frames=5 if capabilities.pictures and capabilities.composites else 1)
    return [render(chosen, capabilities.image_budget)[0] for chosen in slices]


async def _converse(call: ScriptedCall, question: list[Unit]) -> list[Finding]:
    quiet = replace(question[0], pcm=SILENCE)
    for number, unit in enumerate([quiet] * TIMED_UNITS + question):
        await call.play(unit if number % 2 else replace(unit, composite=None))
        if call.speaking and number >= TIMED_UNITS:
            break
    if not call.capabilities.duplex:
        await call.ask()
    for _ in range(UNITS_TO_ANSWER):
        if call.capabilities.duplex and not call.audible_s:
            await call.play(quiet, lasting_s=1)
    if not call.audible_s:
        advice = (
            "Check that the server was started with a model that speaks, in its duplex mode if it has one."
        )
        return [Finding("failed", "It did not answer a spoken question aloud.", advice)]
    spoke = Finding("ok", f'It spoke: "{call.text.strip()}"' if call.text.strip() else "It spoke.")
    if call.capabilities.endless_speech:  # It cannot be stopped, so the gateway mutes it.
        return [spoke]
    if not call.speaking:
        return [spoke, Finding("unknown", "Its answer was over before it could be interrupted.")]
    await call.interrupt()
    for _ in range(UNITS_TO_STAY_QUIET):
        await call.play(quiet, lasting_s=1)
    if call.audible_s:
        advice = "It must end its turn at a unit with force_listen. Upgrade the server, or mend the model."
        return [
            spoke,
            Finding("failed", f"It spoke for {call.audible_s:.1f} s more after an interrupt.", advice),
        ]
    return [spoke, Finding("ok", "It stopped when interrupted.")]


def _speed(timings: list[Timing], capabilities: Capabilities) -> Iterator[Finding]:
    listening = [timing for timing in timings if not timing.spoke]
    what = "A unit" if capabilities.step_ms == 1000 else f"A second of {capabilities.step_ms} ms units"
    kinds = {
        what + " with a base frame" * capabilities.pictures: [
            each.seconds for each in listening if not each.has_composite
        ]
    }
    if capabilities.pictures and capabilities.composites:
        kinds[f"{what} with a composite too"] = [each.seconds for each in listening if each.has_composite]
    if spoken := [timing.seconds for timing in timings if timing.spoke]:
        kinds[f"{what} in which it speaks"] = spoken
    advice = _TOO_SLOW
    for what, seconds in kinds.items():
        if not seconds:
            yield Finding("unknown", f"{what} could not be timed.")
            continue
        fits = median(seconds) <= UNIT_BUDGET_S
        text = (
            f"{what} takes {1000 * median(seconds):,.0f} ms of the {1000 * UNIT_BUDGET_S:,.0f} that it may."
        )
        yield Finding("ok" if fits else "failed", text, "" if fits else advice, median(seconds))
        can_lighten = fits and capabilities.composites and "base" in what
        advice = "Add composites=0 to the worker's URL, or use a faster GPU." if can_lighten else _TOO_SLOW


async def _slots_free(backend: WorkerEndpoint, slots: int, unit: Unit) -> Finding:
    """With every slot taken at once, one that the first call still held would be missed."""
    opened = 0
    try:
        async with AsyncExitStack() as calls:
            while opened < slots:
                await (await calls.enter_async_context(scripted_call(backend))).play(unit)
                opened += 1
    except (LinkError, CallError) as error:
        text = f"After the call, {opened} of {slots} slots were free: {getattr(error, 'cause', error)}."
        fewer = f"Set slots={opened} in the worker's URL, or let the server take more sessions. " * bool(
            opened
        )
        return Finding("failed", text, fewer + _ADVICE["worker_busy"])
    return Finding("ok", "It freed its slot." + f" {slots} calls at once were taken." * (slots > 1))
