"""Who speaks next, on a stepped clock."""

import pytest
from msgspec.structs import replace

from duplex import Cue, Prompt, Slice
from duplex import effects as fx
from duplex import events as ev
from duplex.config import VoiceDetection
from duplex.contract import Done, Output
from duplex.input.recent_media import RecentMedia
from gateway.calls.images import render
from tests.duplex.test_conversation import result, with_open_calls
from tests.support.media import level, samples, silence, speech, tone
from tests.support.stepped import DUPLEX, TURN_BASED, Stepped


def notes(call):
    return [prompt.note for prompt in call.all(Prompt)]


def answer(call, seconds=0.2):
    call(Output(call.all(Prompt)[-1].epoch, tone(seconds, level=0.01), 16_000, "Yes.", end_of_turn=True))


def test_the_idle_prompt_waits_for_every_tool():
    call, (first, second) = with_open_calls(2)
    call(ev.Configure(turn_detection=VoiceDetection(idle_ms=1000)))
    call(result(first))
    call.stream(silence(5))
    assert not call.all(fx.IdleTimeout)
    call(result(second))
    call.stream(silence(1.1))
    assert call.all(fx.IdleTimeout)


def test_a_report_waits_for_a_tool_and_for_the_answer_that_follows_it():
    call, (call_id,) = with_open_calls(1)
    call(Output(0, speak_up="a cat"), at=5)
    call(result(call_id), at=10)
    call(ev.Respond(), at=10.1)
    answer(call)
    call.stream(silence(1))
    assert notes(call) == ["", "", "a cat"] and not call.codes()


def test_a_report_waits_for_push_to_talk():
    call = Stepped(TURN_BASED)
    call(ev.Configure(turn_detection=None))
    call.stream(tone(1))
    call(Output(0, speak_up="a cat"))
    call.stream(silence(2) + tone(8))
    call(ev.Commit())
    call(ev.Respond())
    answer(call)
    call(ev.Tick(), at=call.now + 2)
    assert notes(call) == ["", "a cat"]


def test_a_client_that_streams_silence_and_never_commits_still_gets_a_report():
    call = Stepped(TURN_BASED)
    call(ev.Configure(turn_detection=None))
    for second in range(8):
        call.stream(silence(1))
        call(Output(0, speak_up="a cat") if second == 0 else ev.Tick())
    assert notes(call) == ["a cat"]


def test_a_report_that_the_user_spoke_over_follows_that_turn_and_one_that_was_heard_does_not():
    call = Stepped(TURN_BASED)
    call(Output(0, speak_up="a cat"))
    for heard_s in (0, 1.5):
        answer(call, 3)
        call.stream(silence(heard_s) + tone(0.5) + silence(0.6))
        answer(call)
        call.stream(silence(0.5))
    assert notes(call) == ["a cat", "", "a cat", ""]


def test_a_close_waits_for_a_busy_model_and_for_what_it_then_finds():
    call = Stepped(TURN_BASED)
    call(ev.Audio(silence(1)))
    call(ev.Close())
    for second in range(1, 40):
        call(Output(0, busy=True, unit=(index := call.all(Slice)[-1].index)))
        call(Done(index))
        call(ev.Tick(), at=second + 1)
    assert not call.all(fx.Ended) and call.all(Slice)[-1].filler
    call(Output(0, speak_up="a cat"))
    call(Done(call.all(Slice)[-1].index))
    answer(call)
    assert notes(call) == ["a cat"] and call.effects[-1] == fx.Ended("client_closed")


def test_an_audio_item_and_the_microphones_buffer_stay_apart():
    call, media = Stepped(TURN_BASED), RecentMedia()
    call(ev.Configure(turn_detection=None))
    for event in (ev.Audio(level(1, 0.4)), ev.AudioItem(level(2, 1.5)), ev.Audio(level(3, 0.3)), ev.Commit()):
        call(event)
    call.acknowledge()
    for unit in call.all(Slice):
        media.add(render(unit, 0)[0])
    assert list(map(media.audio, call.all(Cue))) == [level(2, 1.5), level(1, 0.4) + level(3, 0.3)]


@pytest.mark.parametrize("step_ms", [80, 1000])
@pytest.mark.parametrize("room", [silence(2), tone(2, level=0.03)], ids=["silent", "humming"])
def test_a_call_is_not_quiet_while_the_user_talks_to_a_duplex_model(step_ms, room):
    call, seen = Stepped(replace(DUPLEX, step_ms=step_ms)), []
    voice = (samples(speech("france")[:32_000]) // 2 + samples(room[:32_000])).astype("<i2").tobytes()
    for audio in (room, voice, room[:16_000], room):
        call.stream(audio)
        seen.append(call.session.is_quiet)
    assert seen == [True, False, False, True]


def test_two_notes_that_come_while_the_user_talks_are_both_said():
    call = Stepped(TURN_BASED)
    call.stream(tone(1))
    call(Output(0, speak_up="a cat"))
    call(Output(0, speak_up="a dog"))
    for _ in range(3):
        call.stream(silence(1.5))
        answer(call)
    assert notes(call) == ["", "a cat", "a dog"]


def test_a_note_that_cannot_be_said_is_reported():
    busy, duplex = Stepped(TURN_BASED), Stepped()
    busy.stream(tone(1))
    for number in range(17):
        for call in (busy, duplex):
            call(Output(0, speak_up=f"thing {number}"))
    assert (busy.codes(fx.Notice), duplex.codes(fx.Notice)) == (["report_dropped"], ["model_warning"])
