"""A model that runs at the pace of speech, with the habits of the real ones."""

import pytest
from msgspec.structs import replace

from duplex import Slice
from duplex import effects as fx
from duplex import events as ev
from duplex.contract import Done, Output
from tests.support.accompanied import SPEECH_ONLY, Accompanied
from tests.support.media import level, silence, tone
from tests.support.stepped import DUPLEX, Stepped

LIVE = replace(
    DUPLEX, step_ms=80, endless_speech=True, pictures=False, context_tokens=3000, tokens_per_unit=1
)


class Paced:
    """A microphone in real time, and a model that takes 76 ms for each step of 80."""

    def __init__(self, call):
        self.call, self.unsent, self.free_at, self.done, self.ticks = call, b"", 0.0, 0, 0
        self.delays = []  # From when each answered unit was spoken.

    def run(self, seconds, pcm=None, model_works=True, network_works=True):
        call = self.call
        for _ in range(round(seconds * 50)):
            self.ticks += 1
            call.now = self.ticks / 50
            self.unsent += pcm or silence(0.02)
            while network_works and self.unsent:
                chunk, self.unsent = self.unsent[:3200], self.unsent[3200:]
                call(ev.Audio(chunk))
            units = call.all(Slice)
            if not model_works or self.done == len(units):
                self.free_at = call.now
            elif call.now >= self.free_at + 0.076:
                self.free_at, unit, self.done = self.free_at + 0.076, units[self.done], self.done + 1
                self.delays.append(call.now - unit.end / 16_000)
                call(Done(unit.index))
            if self.ticks % 50 == 0:
                call(ev.Tick())

    @property
    def skipped_s(self):
        return sum(each.skipped_s for each in self.call.all(fx.Notice))


def test_it_begins_at_the_present_however_long_it_takes_to_open_and_the_companion_hears_the_rest():
    call = Accompanied(LIVE, SPEECH_ONLY)
    call.words = ["Hello?"]
    call(ev.Configure({"instructions": "x" * 2500}))
    (paced := Paced(call)).run(1, tone(0.02), model_works=False)
    paced.run(44, model_works=False)
    assert call.codes(fx.Notice) == ["model_starting"] and call.transcript == [("user", "Hello?")]
    paced.run(3)
    assert max(paced.delays[4:]) < 1 and call.codes(fx.Notice) == ["model_starting", "audio_skipped"]
    heard_s = sum(unit.end - unit.start for unit in call.all(Slice)) / 16_000
    assert heard_s + paced.skipped_s == pytest.approx(48, abs=0.1)


@pytest.mark.parametrize("what", ["model_works", "network_works"])
def test_the_delay_is_normal_again_soon_after_a_stall(what):
    (paced := Paced(call := Stepped(LIVE))).run(4)
    paced.run(2.4 if what == "model_works" else 5, **{what: False})
    paced.run(3)
    assert paced.delays[-1] < 0.4 and paced.skipped_s > 1 and not call.all(fx.Reconnect)


def test_a_model_that_falls_silent_is_given_up_in_about_three_seconds_and_the_next_gets_nothing_stale():
    (paced := Paced(call := Stepped(LIVE))).run(4)
    paced.run(4.1, model_works=False)
    assert "worker_lost" in call.codes(fx.Notice)
    paced.run(10, model_works=False)
    (first, *_) = [each for each in call(ev.WorkerReady(LIVE)) if isinstance(each, Slice)]
    assert call.now - first.end / 16_000 < 0.7


def test_a_clip_that_is_sent_at_once_is_heard_whole_even_by_a_model_that_opens_slowly():
    call = Stepped(LIVE)
    call(ev.Audio(tone(8)))
    for second in range(1, 10):
        call(ev.Tick(), at=second)
    call.acknowledge()
    assert b"".join(unit.pcm for unit in call.all(Slice)) == tone(8)


def test_continuous_output_leaves_out_as_much_silence_as_a_stall_has_queued():
    call = Stepped(LIVE)
    call(ev.Configure(continuous=True))
    (paced := Paced(call)).run(4)
    paced.run(5, network_works=False)
    paced.run(7)
    streamed_s = sum(each.duration_s for each in call.all(fx.Silence))
    gaps = [b.at_s - a.at_s for a, b in zip(call.all(fx.Silence), call.all(fx.Silence)[1:], strict=False)]
    assert max(gaps) == pytest.approx(5, abs=0.3) and streamed_s < 11.5


@pytest.mark.parametrize(("user_spoke", "is_heard"), [(True, True), (False, False)])
def test_the_answer_after_a_short_pause_is_heard_only_if_the_user_has_just_spoken(user_spoke, is_heard):
    call = Stepped(LIVE)

    def model(seconds, value, user=silence):
        for _ in range(round(seconds / 0.08)):
            call.stream(user(0.08), 2560)
            call(Output(0, level(value, 0.08), 16_000, unit=0))

    model(2, 10)
    model(1, 5000)
    call(ev.Interrupt("barge_in"))
    model(1, 5000, tone if user_spoke else silence)
    model(0.4, 10)
    model(1, 7000)
    assert any(level(7000, 0.08) in each.pcm for each in call.all(fx.Speech)) == is_heard
    assert sum(each.pcm.count(level(5000, 0.08)) for each in call.all(fx.Speech)) == 12
