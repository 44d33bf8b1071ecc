"""Written, sent and played, on a stepped clock."""

import pytest

from duplex import Prompt, ToolCall, Turn
from duplex import effects as fx
from duplex import events as ev
from duplex.contract import Output
from tests.support.media import silence
from tests.support.stepped import TURN_BASED, Stepped


def speaking(seconds, max_ahead_ms=500, takes_speech=True, **more):
    call = Stepped(TURN_BASED)
    call.takes_speech = takes_speech
    call(ev.Configure(max_ahead_ms=max_ahead_ms))
    call(ev.AddItem(Turn("", "user", "Count.")))
    call(ev.Respond())
    call(Output(0, silence(seconds), 16_000, "one two three four five", end_of_turn=True, **more), at=10)
    return call


def seconds_sent(call):
    return sum(speech.duration_s for speech in call.all(fx.Speech))


def wake_until(call, end):
    while call.session.wake_at <= end:
        call(ev.Wake(), at=call.session.wake_at)


def test_paced_speech_follows_the_clock_and_waits_for_a_client_that_is_behind():
    call = speaking(10)
    wake_until(call, 12)
    assert 2.5 <= (sent_s := seconds_sent(call)) <= 2.7
    call(ev.Played(None, 1000), at=12)
    wake_until(call, 13)
    assert seconds_sent(call) == sent_s
    wake_until(call, 13.2)
    assert seconds_sent(call) == pytest.approx(sent_s + 0.2) and not call.all(fx.ReplyEnded)


def test_other_news_overtakes_paced_speech_and_an_interrupt_drops_the_rest():
    call = speaking(10)
    assert call(ev.ClearInput()) == [fx.InputCleared()]
    call(ev.Interrupt())
    sent_s = seconds_sent(call)
    wake_until(call, 30)
    assert [(ended.status, ended.text) for ended in call.all(fx.ReplyEnded)] == [("cancelled", "")]
    assert seconds_sent(call) == sent_s < 1


def test_a_tool_does_not_wait_for_paced_speech():
    call = speaking(10, tool_calls=(ToolCall("0", "weather", "{}"),))
    assert call.all(fx.ToolCallEnded) and not call.all(fx.ReplyEnded)


def test_a_close_sends_all_that_is_left():
    call = speaking(10)
    call(ev.Close())
    assert seconds_sent(call) == pytest.approx(10) and call.effects[-1] == fx.Ended("client_closed")


def test_the_clock_runs_only_for_what_the_transport_took():
    call = speaking(10, max_ahead_ms=None, takes_speech=False)
    call(ev.Tick(), at=60)
    assert not call.all(fx.TurnOver)
    for speech in call.all(fx.Speech)[:2]:
        call(ev.Sent(speech))
    call(ev.Interrupt(), at=90)
    call(ev.Respond())
    assert call.all(Prompt)[-1].history[-1].text == "one two"


def test_a_turn_is_over_as_soon_as_it_has_been_played():
    call = speaking(3, max_ahead_ms=None)
    assert call.session.wake_at == pytest.approx(13) and not call.all(fx.TurnOver)
    wake_until(call, 14)
    assert [turn.text for turn in call.all(fx.TurnOver)[0].heard] == ["Count.", "one two three four five"]
