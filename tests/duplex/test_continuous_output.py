"""Audio at the speed of playback, with silence between replies."""

from itertools import pairwise

import pytest

from duplex import Prompt, Turn
from duplex import effects as fx
from duplex import events as ev
from duplex.contract import Output
from tests.support.media import tone
from tests.support.stepped import DUPLEX, TURN_BASED, Stepped


def continuous(model=TURN_BASED):
    (call := Stepped(model))(ev.Configure(continuous=True))
    return call


def wait(call, seconds):
    until = call.now + seconds
    while call.session.wake_at <= until:
        call(ev.Wake(), call.session.wake_at)
        assert end_of(stream(call)[-1]) <= call.now + 0.181
    call.now = until


def stream(call):
    return call.all(fx.Speech | fx.Silence)


def end_of(piece):
    return piece.at_s + piece.duration_s


def test_the_stream_has_no_gap_and_each_word_leaves_with_its_share_of_the_sound():
    wait(call := continuous(), 1)
    call(ev.Respond())
    call(Output(0, text="One two six"))
    wait(call, 0.5)
    assert not call.all(fx.Speech)
    call(Output(0, tone(1.1, 24_000), end_of_turn=True))
    wait(call, 3)
    assert all(end_of(one) == pytest.approx(two.at_s) for one, two in pairwise(stream(call)))
    first = call.all(fx.Speech)[0].at_s
    words = {each.text: round(each.at_s - first, 1) for each in call.all(fx.Speech) if each.text}
    assert words == {"One": 0, " two": 0.3, " six": 0.7} and end_of(stream(call)[-1]) > 4.5


def test_an_interrupt_is_heard_within_200_ms_and_what_was_sent_counts_as_heard():
    (call := continuous())(ev.Respond())
    call(Output(0, tone(0.3, 24_000), text="Kept."))
    call(Output(0, tone(9, 24_000), text=" Dropped.", end_of_turn=True))
    wait(call, 0.25)
    call(ev.Interrupt("turn_detected"))
    wait(call, 1)
    assert end_of(call.all(fx.Speech)[-1]) <= 0.25 + 0.2
    call(ev.Respond())
    assert [turn.text for turn in call.all(Prompt)[-1].history] == ["Kept."]


def test_a_model_that_speaks_in_real_time_gets_no_silence_inside_its_reply():
    wait(call := continuous(DUPLEX), 1)
    for step in range(50):
        call(Output(0, tone(0.08), 16_000))
        wait(call, 0.08 + (0.03 if step % 2 else -0.03))
    kinds = [type(each) for each in stream(call)]
    assert fx.Silence not in kinds[kinds.index(fx.Speech) :]


def test_a_remark_waits_for_the_user_and_the_reply_and_outlives_an_interrupt():
    (call := continuous())(ev.Respond())
    call(Output(0, tone(5, 24_000), text="Long.", end_of_turn=True))
    call(ev.AddItem(Turn("", "system", "News."), then="speak"))
    wait(call, 1)
    assert len(call.all(Prompt)) == 1
    call(ev.Interrupt())
    assert call.all(Prompt)[1].history[-1].text == "News."
