"""The companion's captions, and what happens when it is slow or gone."""

import pytest
from msgspec.structs import replace

from duplex import Cue, Slice
from duplex import effects as fx
from duplex import events as ev
from duplex.companion.captions import MAX_TURNS, REJOIN_S
from duplex.config import VoiceDetection
from duplex.contract import Failure
from tests.support.accompanied import Accompanied
from tests.support.media import rms, silence, tone
from tests.support.stepped import DUPLEX, TURN_BASED, Stepped


def captions(call):
    return [each.failure or each.text for each in call.all(fx.Transcribed)]


@pytest.mark.parametrize("model", [DUPLEX, replace(DUPLEX, short_units=True), replace(DUPLEX, step_ms=80)])
def test_the_model_gets_what_it_would_without_captions_and_the_client_no_speech_events(model):
    call, alone = Accompanied(model), Stepped(model)
    call.words = ["One.", "Two."]
    for each in (call, alone):
        each.stream((tone(0.7) + silence(0.9)) * 2)
    assert captions(call) == ["One.", "Two."]
    assert call.all(fx.WorkerRequest) == alone.all(fx.WorkerRequest)
    assert not call.all(fx.SpeechStarted | fx.SpeechStopped)


def test_the_companion_gets_the_turn_as_soon_as_it_is_over_and_nothing_else():
    call = Accompanied()
    call.wait(5)
    call.say("Hello.", then_s=0.9)
    sent = [each.request for each in call.all(fx.ToCompanion)]
    (turn,) = [each.pcm for each in sent if isinstance(each, Slice) and each.pcm]
    assert tone(0.6) in turn and len(turn) < len(tone(1.2))


def test_a_turn_goes_before_the_reply_that_overtook_it():
    call = Accompanied()
    call.model_says("Hi.")
    call.wait(1)
    call.say("How are you?", then_s=0.2)
    call.model_says("Fine.")
    call.wait(2)
    assert call.transcript == [("assistant", "Hi."), ("user", "How are you?"), ("assistant", "Fine.")]
    assert call.all(fx.ItemAdded)[0].previous_id == call.all(fx.ReplyStarted)[0].reply.item_id


@pytest.mark.parametrize("waits_s", [0, 3])
def test_a_client_that_commits_by_itself_is_answered_and_captioned_once(waits_s):
    call = Accompanied()
    call.words = ["Hello."]
    call.stream(tone(1.5))
    call(ev.Tick(), at=call.now + waits_s)
    call(ev.Commit())
    assert not call.codes() and "".join(captions(call)) == "Hello."
    assert [(cue.start, cue.end) for cue in call.all(Cue)] == [(0, 24_000)]
    assert all(rms(unit.pcm) for unit in call.all(Slice)) and len(call.all(Slice)) == 2


def test_a_turn_based_model_without_transcripts_is_not_kept_waiting_for_them():
    call = Accompanied(TURN_BASED)
    call.transcribes = False
    call.say("Hello.")
    assert call.all(fx.ReplyStarted) and not captions(call)
    call.transcribe()
    assert captions(call) == ["Hello."]


def test_a_slow_companion_makes_captions_late_and_no_unit():
    call = Accompanied()
    call.transcribes = False
    for words in ("One.", "Two.", "Three."):
        call.say(words, then_s=19.4)
    assert len(call.all(Slice)) == 60 and not captions(call) and not call.all(fx.Notice)
    for _ in range(3):
        call.transcribe()
    assert captions(call) == ["One.", "Two.", "Three."]


def test_a_dead_companion_is_warned_of_once_fails_its_turns_and_rejoins():
    call = Accompanied()
    call.kill_companion()
    call.stream(tone(1))
    call.wait(REJOIN_S + 2)
    call.kill_companion()
    call.say("Still there?")
    call.revive_companion()
    assert captions(call) == ["the companion is not available", "Still there?"]
    assert call.codes(fx.Notice) == ["companion_unavailable"] and not call.all(fx.Ended | fx.Reconnect)


def test_a_turn_that_crashes_the_companion_is_tried_twice_and_costs_no_other():
    call = Accompanied()
    call.transcribes = False
    call.stream(tone(1) + silence(1))
    call.say("Next.")
    for _ in range(2):
        call(ev.FromCompanion(Failure("model_error", "it raised")))
    call.transcribe()
    assert captions(call) == ["the companion was lost twice while it had this turn", "Next."]


def test_turns_that_wait_are_bounded():
    call = Accompanied(worker_timeout_s=1000)
    call.transcribes = False
    call.stream((tone(0.3) + silence(0.7)) * (MAX_TURNS + 2) + silence(1), 6400)
    assert captions(call) == ["the companion is too far behind"] * 2


def test_a_closing_call_waits_for_its_last_caption_but_not_for_long():
    for answers in (True, False):
        call = Accompanied()
        call.transcribes, call.words = False, ["Bye."]
        call.stream(tone(1))
        call(ev.Close())
        assert not call.all(fx.Ended)
        call.transcribe() if answers else call(ev.Tick(), at=call.now + 6)
        assert call.all(fx.Ended) and captions(call) == ["Bye."] * answers and not call.all(fx.Notice)


def test_the_last_words_before_a_hang_up_reach_the_transcript():
    call = Accompanied()
    call.words = ["Bye."]
    call(ev.Configure(turn_detection=VoiceDetection()))
    call.stream(tone(1))
    call(ev.End("hung_up"))
    call(ev.Settle(b""))
    call.acknowledge()
    assert call.session.is_settled and call.transcript == [("user", "Bye.")]


def test_a_move_keeps_the_turn_that_had_no_caption_yet():
    call = Accompanied()
    call.transcribes = False
    call.say("Hello.")
    call.transcribes = True
    call(ev.Moving())
    assert captions(call) == ["Hello."] and not call.all(fx.Problem)
    assert "companion_unavailable" not in call.codes(fx.Notice)
