"""Set sentences, a backend's own audio and greetings."""

import pytest
from msgspec.structs import replace

from duplex import Prompt, Turn
from duplex import effects as fx
from duplex import events as ev
from duplex.contract import Output
from duplex.floor import SECOND_VOICE_WAITS_S
from tests.support.accompanied import SPEECH_ONLY, Accompanied
from tests.support.media import silence, tone
from tests.support.stepped import DUPLEX, TURN_BASED

ENDLESS = replace(DUPLEX, step_ms=80, endless_speech=True)
SENTENCE = "one two three four five six seven eight"


def endings(call):
    return [(each.status, each.reason) for each in call.all(fx.ReplyEnded)]


@pytest.mark.parametrize("model", [DUPLEX, ENDLESS])
def test_a_set_sentence_is_spoken_alone_and_the_model_learns_of_it(model):
    call = Accompanied(model)
    call.say("Hello.")
    call(ev.Respond(say="Please hold.", metadata={"from": "desk"}))
    call.model_says("Meanwhile")
    asked = call.companion_answers("Please hold.", seconds=2)
    call.wait(1)
    call.model_says("I say")
    call.wait(6)
    assert (asked.task, asked.note, call.spoken) == ("say", "Please hold.", "Please hold.")
    assert call.all(fx.ReplyStarted)[0].reply.metadata == {"from": "desk"}
    assert call.given == [("user", "Hello."), ("assistant", "Please hold.")]
    call.model_says("Back again.")
    assert call.spoken.endswith("Back again.")


def test_the_user_can_interrupt_it_without_voice_detection_and_the_transcript_has_what_was_played():
    call = Accompanied()
    call(ev.Respond(say=SENTENCE, audio=tone(8, 24_000)))
    call.wait(3)
    call.say("Wait.", then_s=2)
    assert call.transcript == [("assistant", "one two three"), ("user", "Wait.")]
    assert endings(call) == [("cancelled", "turn_detected")]
    assert sum(each.duration_s for each in call.all(fx.Speech)) < 4  # The client has had little more.


def test_it_waits_for_the_model_but_not_for_ever_and_sentences_keep_their_order():
    call = Accompanied()
    call.model_says("On and on", ends=False)
    for text in ("First.", "Second."):
        call(ev.Respond(say=text, audio=tone(1, 24_000)))
    call.wait(SECOND_VOICE_WAITS_S - 1)
    assert call.spoken == "On and on"
    call.wait(4)
    assert (
        call.spoken == "On and onFirst.Second."
        and [status for status, _ in endings(call)][1:] == ["completed"] * 2
    )


def test_it_outlives_the_loss_of_the_model():
    call = Accompanied()
    call(ev.Respond(say="Hold on."))
    call(ev.WorkerLost("killed"))
    call.companion_answers("Hold on.", seconds=0.2)
    assert endings(call) == [("completed", None)]


@pytest.mark.parametrize("when", ["before", "during", "never answers"])
def test_without_its_companion_it_fails_and_the_model_has_the_floor_again(when):
    call = Accompanied()
    if when == "before":
        call.kill_companion()
    call(ev.Respond(say="Hold on."))
    call.kill_companion() if when == "during" else call.wait(32 * (when != "before"))
    call.model_says("Hello.")
    assert [status for status, _ in endings(call)] == ["failed", "completed"] and call.spoken == "Hello."
    assert "companion_failed" in call.codes(fx.Notice)


def test_a_model_that_can_say_it_does_so_in_its_own_voice():
    call = Accompanied(replace(TURN_BASED, features=TURN_BASED.features | {"set_sentences"}))
    call(ev.Respond(say="Hold on."))
    assert [(each.task, each.note) for each in call.all(Prompt)] == [("say", "Hold on.")] and not call.prompt


def test_commentary_is_a_set_sentence_for_a_model_that_cannot_read_and_is_no_lasting_note():
    call = Accompanied()
    for text in ("Sunny.", "Warm."):
        call(ev.AddItem(Turn(text, "system", f"Say: {text}"), then="speak", say=text))
    for text in ("Sunny.", "Warm."):
        assert call.companion_answers(text, seconds=0.2).note == text
    call.wait(1)
    assert call.transcript == [("assistant", "Sunny."), ("assistant", "Warm.")]


def test_a_greeting_comes_from_the_model_if_it_is_quick_and_else_from_the_companion():
    quick, slow = Accompanied(), Accompanied()
    for call in (quick, slow):
        call(ev.Respond(metadata={"why": "greet"}))
        call.wait(1)
    quick.model_says("Hello.")
    for call in (quick, slow):
        call.wait(3)
    slow.companion_answers("Hello.", seconds=0.2)
    for call in (quick, slow):
        assert call.spoken == "Hello." and not call.prompt
        assert [each.reply.metadata for each in call.all(fx.ReplyEnded)] == [{"why": "greet"}]


@pytest.mark.parametrize("offer", [SPEECH_ONLY, frozenset()])
def test_a_greeting_that_nothing_can_give_ends_and_says_why(offer):
    call = Accompanied(offer=offer)
    call(ev.Respond())
    call.wait(10)
    assert endings(call) == [("incomplete", "model_kept_listening")]
    assert "--llm-url" in call.all(fx.Notice)[0].message


def test_the_companion_never_answers_speech_in_the_models_place():
    call = Accompanied()
    call.say("Hello?")
    call(ev.Respond())
    call.wait(10)
    assert not call.prompt and endings(call) == [("incomplete", "model_kept_listening")]


def test_an_instruction_greets_only_before_anything_has_been_said():
    call = Accompanied(TURN_BASED)
    call(ev.AddItem(Turn("a", "system", "Greet the caller."), then="greet"))
    call.stream(silence(0.1))
    assert len(call.all(Prompt)) == 1
    call(Output(0, text="Hello.", end_of_turn=True))
    call(ev.AddItem(Turn("b", "system", "Be brief."), then="greet"))
    call.wait(2)
    assert len(call.all(Prompt)) == 1
