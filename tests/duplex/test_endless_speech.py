"""A model that steps every 80 ms and sends sound all the time."""

import msgspec
import numpy as np
import pytest

from duplex import Capabilities, Open, Slice
from duplex import effects as fx
from duplex import events as ev
from duplex.contract import Done, Output, Stop
from tests.support.media import pieces, samples, silence, speech, tone
from tests.support.stepped import Stepped

STEP_BYTES = 2560
ENDLESS = Capabilities(step_ms=80, endless_speech=True, sample_rate=16_000, tokens_per_unit=1)


def play(call, said, noise_rms=40, heard=None):
    """Each step of the microphone gets a step of `said`, over the codec's noise."""
    noise = np.random.default_rng(len(call.effects)).normal(0, noise_rms, len(said) // 2)
    sound = (samples(said) + noise).clip(-32768, 32767).astype("<i2").tobytes()
    for own, user in zip(
        pieces(sound, STEP_BYTES), pieces(heard or bytes(len(said)), STEP_BYTES), strict=True
    ):
        effects = call(ev.Audio(user.ljust(STEP_BYTES, b"\0")), call.now + 0.08)
        if any(isinstance(each, fx.Reconnect) for each in effects):
            effects = call(ev.WorkerReady(call.capabilities))
        for unit in (each for each in effects if isinstance(each, Slice)):
            call(Output(0, own, 16_000, unit=unit.index))
            call(Done(unit.index))
    return sound


def replies(call):
    return [
        b"".join(each.pcm for each in call.all(fx.Speech) if each.reply == started.reply)
        for started in call.all(fx.ReplyStarted)
    ]


@pytest.mark.parametrize("noise_rms", [0, 15, 60, 150])
@pytest.mark.parametrize("name", ["colour", "france", "see", "stop", "story"])
def test_two_sentences_and_a_breath_are_one_whole_reply_and_the_silence_is_not_sent(name, noise_rms):
    call, words = Stepped(ENDLESS), speech(name)
    loud = np.flatnonzero(np.abs(samples(words)) > 300)
    words = words[2 * loud[0] : 2 * loud[-1]]
    both = words + silence(0.5) + words
    sound = play(call, silence(3.01) + both + silence(4) + words + silence(2), noise_rms)
    first, second = replies(call)
    assert sound[96_320 : 96_320 + len(both)] in first
    # A step of lead, 0.8 s that might have been a breath, and the rest of a step at each end.
    assert max(len(first) - len(both), len(second) - len(words)) <= 13 * STEP_BYTES
    assert [each.status for each in call.all(fx.ReplyEnded)] == ["completed"] * 2


def test_an_interrupt_silences_the_rest_of_the_reply_and_the_model_is_not_reopened():
    call = Stepped(ENDLESS)
    play(call, silence(1.04) + tone(0.96))
    call(ev.Interrupt())
    play(call, tone(2) + silence(1.04) + tone(0.48) + silence(1.04))
    assert [round(len(each) / 32_000, 2) for each in replies(call)] == [1.04, 1.36]
    assert len(call.all(Open)) == len(call.all(Stop)) == 1 and not call.all(fx.Reconnect)


def test_a_client_gets_one_report_for_each_second():
    play(call := Stepped(ENDLESS), silence(10))
    assert len(call.all(Slice)) == 125 and [each.index for each in call.all(fx.UnitReport)] == list(range(10))


def test_a_filling_context_rolls_over_only_when_both_sides_are_quiet():
    call = Stepped(msgspec.structs.replace(ENDLESS, context_tokens=500))  # 40 s
    play(call, silence(26) + tone(6))
    play(call, silence(2), heard=speech("story")[:64_000])
    assert not call.all(fx.Reconnect)
    play(call, silence(5.6))
    assert call.codes(fx.Notice) == ["context_rollover"] and call.all(fx.Reconnect) == [fx.Reconnect(True)]
    assert [each.status for each in call.all(fx.ReplyEnded)] == ["completed"]
