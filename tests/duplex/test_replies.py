import pytest
from hypothesis import given
from hypothesis import strategies as st

from duplex import Prompt, Slice, Turn
from duplex import effects as fx
from duplex import events as ev
from duplex.contract import Failure, Output, Stop
from tests.support.media import level, silence, tone
from tests.support.stepped import TURN_BASED, Stepped


def say(call, text, seconds=1, epoch=0, end=False, at=None):
    return call(Output(epoch, tone(seconds), 16_000, text, end), at)


def asked():
    call = Stepped(TURN_BASED)
    call(ev.AddItem(Turn("question", "user", "Count.")))
    call(ev.Respond())
    return call


def remembered(call):
    call(ev.Respond())
    return [turn.text for turn in call.all(Prompt)[-1].history]


@given(st.lists(st.sampled_from(["speak", "speak", "repeat", "stale", "interrupt", "end"]), max_size=40))
def test_every_sample_of_the_current_epoch_leaves_exactly_once(steps):
    call, epoch, expected, pcm = Stepped(), 0, b"", level(1, 0.01)
    for number, step in enumerate(steps):
        if step == "interrupt":
            call(ev.Interrupt("barge_in"))
            epoch += 1
        elif step == "stale":
            assert call(Output(epoch - 1, pcm)) == []
        elif step == "end":
            call(Output(epoch, end_of_turn=True))
        else:
            pcm = level(number, 0.01) if step == "speak" else pcm
            call(Output(epoch, pcm))
            expected += pcm
    call(ev.Close())
    assert b"".join(speech.pcm for speech in call.all(fx.Speech)) == expected
    assert [news.reply for news in call.all(fx.ReplyEnded)] == [
        news.reply for news in call.all(fx.ReplyStarted)
    ]


def test_an_interrupt_acts_at_once_keeps_the_microphone_and_forces_one_unit_to_listen():
    call = Stepped()
    call.stream(level(5, 1.4))
    say(call, "a long reply", seconds=10)
    assert [type(effect) for effect in call(ev.Interrupt())] == [
        fx.Silenced,
        fx.ReplyEnded,
        Stop,
        fx.TurnOver,
    ]
    call.stream(level(5, 1.6))
    assert [(unit.epoch, unit.force_listen) for unit in call.all(Slice)] == [
        (0, False),
        (1, True),
        (1, False),
    ]
    assert b"".join(unit.pcm for unit in call.all(Slice)) == level(5, 3)


def test_an_interrupt_after_generation_has_ended_still_cuts_the_history_to_what_was_played():
    call = asked()
    say(call, "One two.", 2)
    say(call, " Three four five six.", 6, end=True, at=1)
    effects = call(ev.Interrupt(), at=5.5)
    assert fx.Silenced(call.all(fx.ReplyStarted)[0].reply.id, epoch=1) in effects
    assert len(call.all(fx.ReplyEnded)) == 1 and not call.codes()
    assert say(call, " Late.") == []
    assert remembered(call) == ["Count.", "One two. Three four"]


def test_the_clients_report_outranks_the_estimate():
    call = asked()
    say(call, "One.")
    say(call, " Two.")
    call(ev.Played(None, 0), at=5)
    call(ev.Interrupt(), at=6)
    assert call.all(fx.ReplyEnded)[0].text == "One."
    call(ev.Played(call.all(fx.ReplyStarted)[0].reply.item_id, 2000, truncate=True))
    assert remembered(call)[1] == "One. Two."


def test_a_reply_that_was_never_heard_leaves_the_history():
    call = asked()
    call(Output(0, text="Text that ran ahead of its audio"))
    call(ev.Interrupt())
    assert remembered(call) == ["Count."]


def test_truncating_a_reply_under_way_stops_it():
    call = asked()
    say(call, "One.")
    say(call, " Two.")
    call(ev.Played(call.all(fx.ReplyStarted)[0].reply.item_id, 1000, truncate=True))
    assert [(news.status, news.text) for news in call.all(fx.ReplyEnded)] == [("cancelled", "One.")]


@pytest.mark.parametrize(
    ("event", "code"),
    [
        (ev.Played("item_resp_all_test_1", 1500, truncate=True), "invalid_value"),
        (ev.Played("nothing", 0, truncate=True), "item_truncate_invalid_item_id"),
        (ev.Interrupt(reply_id="another"), "response_cancel_not_active"),
        (ev.Respond(), "conversation_already_has_active_response"),
        (ev.Commit(), "input_audio_buffer_commit_empty"),
        (ev.AddItem(Turn("question", "user", "Again")), "item_create_duplicate_item_id"),
        (ev.DeleteItem("nothing"), "item_delete_invalid_item_id"),
    ],
)
def test_a_refused_request_leaves_the_reply_alone(event, code):
    call = asked()
    say(call, "One.")
    call(event)
    say(call, " Two.", end=True)
    assert call.codes() == [code]
    assert [(news.status, news.text) for news in call.all(fx.ReplyEnded)] == [("completed", "One. Two.")]


def test_gaps_in_a_reply_count_as_underruns():
    call = Stepped()
    for at in (0, 0.9, 2.1, 3.6):
        say(call, "", at=at)
    assert [speech.underrun for speech in call.all(fx.Speech)] == [False, False, False, True]


def test_a_close_pads_the_last_unit_and_waits_for_its_answer():
    call = Stepped()
    call.stream(level(3, 0.4))
    call(ev.Close())
    assert call.all(Slice)[0].pcm == level(3, 0.4) + silence(0.6) and not call.all(fx.Ended)
    say(call, "Goodbye.", 1.01)
    call.acknowledge()
    assert [type(effect) for effect in call.effects[-2:]] == [fx.ReplyEnded, fx.Ended]


def test_a_failed_reply_leaves_the_call_open():
    call = asked()
    call(Failure("upstream_busy", "try later", epoch=0))
    call(ev.Respond())
    say(call, "Now.", epoch=1, end=True)
    assert [news.status for news in call.all(fx.ReplyEnded)] == ["failed", "completed"]


def test_a_duplex_model_is_given_time_to_answer_a_client_that_commits_and_waits():
    call = Stepped()
    call.stream(tone(0.5))
    call(ev.Commit())
    call(ev.Respond())
    for second in range(1, 15):
        call.acknowledge()
        call(ev.Tick(), at=second)
    assert [unit.filler for unit in call.all(Slice)] == [False] + [True] * 8
    assert call.codes(fx.Notice) == ["model_kept_listening"] and len(call.all(fx.ReplyEnded)) == 1


def test_text_that_ran_ahead_of_its_audio_is_not_counted_as_heard():
    call = Stepped()
    call(Output(0, text="word " * 40))
    call(Output(0, tone(2.5), 16_000))
    call(ev.Interrupt(), at=2)
    assert call.all(fx.ReplyEnded)[0].text.split() == ["word"] * 6


def test_a_reply_of_many_pieces_keeps_its_whole_transcript():
    call = Stepped()
    for number in range(600):
        call(Output(0, tone(0.01), 16_000, f"{number} ", end_of_turn=number == 599))
    assert call.all(fx.ReplyEnded)[0].text.split() == [*map(str, range(600))]


def test_long_speech_leaves_in_pieces_that_any_client_takes():
    call = Stepped()
    call(Output(0, tone(5), 16_000, "Hello.", end_of_turn=True))
    pieces = call.all(fx.Speech)
    assert b"".join(piece.pcm for piece in pieces) == tone(5)
    assert [(piece.text, piece.last) for piece in pieces] == [("Hello.", False), ("", False), ("", True)]


def test_each_warning_of_a_model_is_given_once():
    call = Stepped()
    for warning in ("No such voice.", "No tools.", "No such voice."):
        call(Output(0, warning=warning))
    assert [notice.message for notice in call.all(fx.Notice)] == ["No such voice.", "No tools."]
