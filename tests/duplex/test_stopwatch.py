"""Where a turn's time went, and a close that waits for playback."""

import pytest

from duplex import Capabilities, Cue, Tool, ToolCall, Turn
from duplex import effects as fx
from duplex import events as ev
from duplex.contract import Output, Transcript
from tests.support.media import silence, tone
from tests.support.stepped import Stepped

MODEL = Capabilities(
    duplex=False, short_units=True, features=frozenset({"transcription", "tools", "text_input"})
)


def test_each_wait_goes_to_whoever_caused_it():
    (call := Stepped(MODEL))(ev.Configure({"tools": (Tool("look"),)}))
    call.stream(tone(1.024))
    while not call.all(fx.SpeechStopped):
        call.stream(silence(0.032), 1024)
    call(Transcript(call.all(Cue)[-1].item_id, "Hello."), call.now + 0.7)
    call(Output(0, tool_calls=(ToolCall("1", "look", "{}"),), end_of_turn=True), call.now + 4)
    result = Turn("", "tool", "Done.", tool_call=call.all(fx.ToolsIssued)[0].calls[0])
    call(ev.AddItem(result), call.now + 2)
    call(ev.Respond(), call.now + 0.1)
    call(Output(0, text="So."), call.now + 1)
    call.takes_speech = False
    (speech,) = call(Output(0, tone(1), 16_000, metadata={"stages": {"speech": 0.2}}), call.now + 0.3)
    (timed,) = call(ev.Sent(speech), call.now + 0.05)
    expected = {
        "transcription": 700,
        "model": 4800,
        "tool": 2000,
        "client": 100,
        "speech": 500,
        "gateway": 50,
    }
    assert timed.fields["stages_ms"] == expected | {"detection": pytest.approx(500, abs=32)}
    assert timed.outcome == "answered" and timed.started_at == pytest.approx(1.024, abs=0.033)


def test_a_reply_that_never_sounded_has_a_record_too():
    (call := Stepped(MODEL))(ev.Respond())
    call(ev.Interrupt(), 3)
    call(ev.Respond())
    call(Output(1, end_of_turn=True), 4)
    assert [(each.outcome, each.stages_s) for each in call.all(fx.TurnTimed)] == [
        ("interrupted", {"model": 3}),
        ("silent", {"model": 1}),
    ]


@pytest.mark.parametrize("max_ahead_ms", [None, 400])
def test_a_close_after_playback_waits_for_the_last_word_however_long(max_ahead_ms):
    (call := Stepped(MODEL))(ev.Configure(max_ahead_ms=max_ahead_ms))
    call(ev.Respond())
    call(ev.Close(after_playback=True))
    call(Output(0, tone(20), 16_000, end_of_turn=True))
    while not call.all(fx.Ended):
        call(ev.Tick(), call.now + 0.1)
    assert 20 < call.now < 21 and not call.codes(fx.Notice)
