"""What a client asks for by hand: ready-made turns, responses and a close."""

import pytest
from msgspec.structs import replace

from duplex import Cue, Prompt, Slice, Turn
from duplex import effects as fx
from duplex import events as ev
from duplex.contract import Output, Transcript
from tests.support.media import silence, tone
from tests.support.stepped import DUPLEX, TURN_BASED, Stepped

READS = replace(DUPLEX, features=frozenset({"text_input"}))


def ask(call, text):
    call(ev.AddItem(Turn("", "user", text)))
    call(ev.Respond())


def wait(call, seconds):
    for _ in range(seconds):
        call(ev.Tick(), at=call.now + 1)
        call.acknowledge()


def test_an_audio_item_is_one_turn_and_voice_detection_keeps_its_place():
    call = Stepped(TURN_BASED)
    call.stream(silence(1))
    call(ev.AudioItem(tone(1) + silence(1) + tone(1) + silence(1), "mine"))
    call.acknowledge()
    assert call.all(Cue) == [Cue("committed", "mine", 16_000, 80_000)]
    assert not call.all(fx.SpeechStarted | Prompt)
    call.stream(silence(1.024) + tone(1))
    assert [started.at for started in call.all(fx.SpeechStarted)] == [80_000 + 16_384 - 4800]


def test_a_close_waits_for_a_duplex_model_to_answer_what_was_asked():
    call = Stepped()
    call.stream(tone(1.5))
    for event in (ev.Commit(), ev.Respond(), ev.Close()):
        call(event)
    wait(call, 3)
    assert not call.all(fx.Ended)
    call(Output(0, tone(1), 16_000, "Yes.", end_of_turn=True, unit=2))
    assert [ended.text for ended in call.all(fx.ReplyEnded)] == ["Yes."] and call.all(fx.Ended)


def test_a_close_waits_for_the_transcript_of_a_committed_turn():
    call = Stepped(replace(TURN_BASED, features=frozenset({"transcription"})))
    call(ev.Configure(turn_detection=None))
    for event in (ev.Audio(tone(1)), ev.Commit(), ev.Close()):
        call(event)
    call.acknowledge()
    assert [type(effect) for effect in call(Transcript(call.all(Cue)[-1].item_id, "Hello"))] == [
        fx.Transcribed,
        fx.Ended,
    ]


def test_a_reply_that_came_unasked_settles_one_request_and_no_more():
    call = Stepped()
    call.stream(tone(1))
    call(Output(0, text="Yes.", end_of_turn=True, unit=0))
    for responses in (1, 2, 3):
        call(ev.Respond())
        wait(call, 12)
        assert len(call.all(fx.ReplyEnded)) == responses


def test_a_duplex_models_listening_and_a_second_question_do_not_break_up_a_typed_reply():
    call = Stepped(READS)
    ask(call, "One?")
    call(Output(0, text="A "))
    call(Output(0, end_of_turn=True, unit=0))
    ask(call, "Two?")
    call(Output(0, text="reply.", end_of_turn=True))
    assert [ended.text for ended in call.all(fx.ReplyEnded)] == ["A reply."]
    assert call.codes() == ["conversation_already_has_active_response"] and len(call.all(Prompt)) == 1


def test_a_picture_sent_after_the_last_audio_still_reaches_the_model():
    for seconds in (1.5, 2):
        call = Stepped()
        call.stream(tone(seconds))
        for event in (ev.Frame("picture"), ev.Commit(), ev.Respond()):
            call(event)
        wait(call, 3)
        assert [unit.index for unit in call.all(Slice) if unit.base] == [int(seconds)]


@pytest.mark.parametrize("heard_s", [0, 1.3, 2])
def test_a_typed_question_brings_the_camera_to_a_model_that_takes_only_whole_units(heard_s):
    call = Stepped(replace(TURN_BASED, short_units=False))
    call.stream(silence(heard_s))
    wait(call, 5)
    call(ev.Frame("picture"))
    ask(call, "What is this?")
    *_, unit, prompt = call.all(Slice | Prompt)
    assert (unit.base, unit.pcm, type(prompt)) == ("picture", silence(1), Prompt)


def test_a_request_is_answered_although_a_last_scrap_of_audio_followed_it():
    call = Stepped()
    for event in (ev.Audio(tone(1.5)), ev.Commit(), ev.Respond(), ev.Audio(silence(0.02))):
        call(event)
    wait(call, 12)
    assert call.codes(fx.Notice) == ["model_kept_listening"] and call.all(fx.ReplyEnded)
