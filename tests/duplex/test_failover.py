"""Failover, rollover and time limits, on a stepped clock."""

import pytest
from msgspec.structs import replace

from duplex import Cue, Open, Prompt, Slice, Turn
from duplex import effects as fx
from duplex import events as ev
from duplex.contract import Done, Output, Transcript
from gateway.calls.intake import PendingInput
from tests.support.media import level, pieces, silence, tone
from tests.support.stepped import DUPLEX, TURN_BASED, Stepped


def kinds(effects, kind):
    return [effect for effect in effects if isinstance(effect, kind)]


def test_a_new_worker_gets_the_instructions_the_transcript_and_only_unanswered_units():
    call = Stepped()
    call(ev.Configure({"instructions": "Be kind."}))
    call(ev.Audio(level(1) + level(2) + level(3)))
    call(Output(0, tone(1), 16_000, "Hello.", unit=0))
    call(Done(0))
    call(ev.WorkerLost("killed"))
    again = call(ev.WorkerReady(DUPLEX), at=2)
    (opening,) = kinds(again, Open)
    assert (opening.persona.instructions, [turn.text for turn in opening.history]) == ("Be kind.", ["Hello."])
    assert [unit.pcm for unit in kinds(again, Slice)] == [level(2), level(3)]
    assert (
        call.codes(fx.Notice) == ["worker_lost"]
        and "not the model's memory" in call.all(fx.Notice)[0].message
    )


def test_a_question_whose_worker_died_before_answering_is_asked_again_whole():
    call = Stepped(TURN_BASED)
    call.stream(tone(2) + silence(1))
    call(Transcript(call.all(Cue)[-1].item_id, "a question"))
    call(ev.WorkerLost("killed"))
    before = len(call.effects)
    call(ev.WorkerReady(TURN_BASED))
    call.acknowledge()
    again = call.effects[before:]
    assert b"".join(unit.pcm for unit in kinds(again, Slice)).startswith(tone(2))
    assert len(kinds(again, Prompt)) == 1 and not call.all(fx.ReplyEnded)


def test_a_unit_that_kills_workers_loses_its_pictures_and_then_its_call():
    call = Stepped()
    call(ev.Frame("picture"))
    call(ev.Audio(level(1)))
    for _ in range(3):
        call(ev.WorkerLost("killed"))
        call(ev.WorkerReady(DUPLEX))
    assert [unit.base for unit in call.all(Slice)] == ["picture", "picture", None]
    assert call.all(fx.Ended) == [fx.Ended("worker_failed", failed=True)]


def test_a_replacement_that_accepts_and_says_nothing_is_given_up_too():
    call = Stepped(worker_timeout_s=5)
    call(ev.Audio(level(1)))
    for attempt in range(1, 4):
        assert not kinds(call(ev.Tick(), at=call.now + 4), fx.Reconnect)
        call(ev.Tick(), at=call.now + 2)
        assert len(call.all(fx.Reconnect | fx.Ended)) == attempt
        call(ev.WorkerReady(DUPLEX))
    assert call.codes() == ["worker_failed"]


def test_a_call_with_no_worker_to_move_to_ends_by_name():
    call = Stepped(failover_timeout_s=90)
    call(ev.WorkerLost("killed"))
    assert not call(ev.Tick(), at=89)
    call(ev.Tick(), at=91)
    assert call.codes() == ["worker_unavailable"]


@pytest.mark.parametrize(("speaks", "longest"), [(False, 15), (True, 20)], ids=["quiet", "exact fill"])
def test_an_hour_through_a_20_unit_context_is_one_call(speaks, longest):
    small = replace(DUPLEX, context_tokens=20 * 100, tokens_per_unit=100)
    call, lengths, indexes = Stepped(small), [], []
    for second in range(3600):
        effects = call(ev.Audio(level(1)), at=second + 1)
        if reconnect := kinds(effects, fx.Reconnect):
            assert reconnect == [fx.Reconnect(same_slot=True)]
            effects = call(ev.WorkerReady(small))
        lengths += [0] * len(kinds(effects, Open))
        (unit,) = kinds(effects, Slice)
        lengths[-1] += 1
        indexes.append(unit.index)
        if speaks:
            call(Output(0, b"\1\0", unit=unit.index))
        call(Done(unit.index))
        call.effects = call.all(fx.Problem | fx.Ended)
    assert indexes == list(range(3600)) and set(lengths) == {longest} and not call.effects


def test_the_workers_own_count_of_its_context_wins_over_the_estimate():
    call = Stepped(replace(DUPLEX, context_tokens=8000, features=frozenset({"text_input"})))
    call(ev.AddItem(Turn("", "user", "remember me")))
    call(ev.Audio(level(1)))
    call(Done(0, context_tokens=7000))
    call(ev.Audio(level(2)))
    assert call.codes(fx.Notice) == ["context_rollover"]
    assert kinds(call(ev.WorkerReady(call.capabilities)), Open)[0].history[0].text == "remember me"


@pytest.mark.parametrize("limit", ["max_duration", "idle_timeout"])
def test_a_time_limit_is_warned_of_and_named(limit):
    call = Stepped(**{f"{limit}_s": 10})
    assert call.all(fx.Opened)[0].max_duration_s == (10 if limit == "max_duration" else None)
    for second in range(1, 10):
        call(ev.Tick(), at=second)
    assert call.codes(fx.Notice) == [limit] and not call.all(fx.Ended)
    assert call(ev.Tick(), at=10) == [fx.Ended(limit)]


def test_a_silent_client_still_opens_its_session_before_a_model_server_gives_up():
    call = Stepped()
    assert not call(ev.Tick(), at=2) and call(ev.Tick(), at=4) == [Open()]


def test_what_waits_in_line_is_bounded():
    lobby, told = PendingInput(), []
    for _ in range(500):
        for event in (ev.Audio(level(1)), ev.Frame("720p", byte_count=1 << 20), ev.Commit()):
            told += lobby.hold(event, None, "caller")
    assert [event for event, *_ in lobby.held] == [ev.Commit()] * 256
    assert {news.code for news in told} == {"media_skipped", "not_ready"}


def test_a_prompt_that_kills_workers_is_not_retried_for_ever():
    call = Stepped(TURN_BASED)
    call.stream(tone(2) + silence(1))
    for _ in range(3):
        call(ev.WorkerLost("out of memory"))
        call(ev.WorkerReady(TURN_BASED))
        call.acknowledge()
    assert call.codes() == ["worker_failed"] and len(call.all(Prompt)) == 3


def test_long_instructions_leave_room_to_listen_or_are_refused():
    call = Stepped(replace(DUPLEX, context_tokens=1000))
    call(ev.Configure({"instructions": "x" * 1501}))
    assert "1500 characters" in call.all(fx.Unsupported)[0].message
    call(ev.Configure({"instructions": "x" * 1500}))
    call(ev.WorkerReady(call.capabilities))
    call.stream(level(1, 25))
    assert not call.all(fx.Notice)


def test_reopening_a_duplex_model_ends_the_reply_that_it_has_forgotten():
    call = Stepped(replace(DUPLEX, context_tokens=1000))
    call(ev.Audio(level(1)))
    call(Output(0, tone(1), 16_000, "Hello", unit=0))
    call(Done(0))
    call(ev.Configure({"instructions": "Be brief."}))
    assert not kinds(call(ev.Audio(level(1))), fx.Reconnect)  # New instructions wait until it has finished.
    call(Done(1, context_tokens=995))
    assert kinds(call(ev.Audio(level(1))), fx.Reconnect)  # A full context cannot.
    assert [ended.status for ended in kinds(call(ev.WorkerReady(DUPLEX)), fx.ReplyEnded)] == ["incomplete"]


def test_a_turn_based_model_gets_new_instructions_without_losing_what_it_heard():
    call = Stepped(TURN_BASED)
    call.stream(tone(1) + silence(1))
    call(Output(0, text="Yes.", end_of_turn=True))
    call(ev.Configure({"instructions": "Be brief."}))
    call.stream(tone(1) + silence(1))
    assert not call.all(fx.Reconnect) and call.all(Prompt)[1].persona.instructions == "Be brief."


def test_speech_that_names_no_unit_does_not_count_as_an_answer_to_any():
    call = Stepped()
    call(ev.Audio(level(1) + level(2)))
    call(Output(0, text="Typed, so"))
    call(ev.WorkerLost("killed"))
    assert [unit.index for unit in kinds(call(ev.WorkerReady(DUPLEX)), Slice)] == [0, 1]


def test_a_reply_that_stalls_is_asked_of_another_worker():
    call = Stepped(TURN_BASED, worker_timeout_s=5)
    call(ev.AddItem(Turn("", "user", "Hello")))
    call(ev.Respond())
    assert not call(ev.Tick(), at=9)
    assert fx.Reconnect(same_slot=False) in call(ev.Tick(), at=11)
    assert len(kinds(call(ev.WorkerReady(TURN_BASED)), Prompt)) == 1 and not call.all(fx.ReplyEnded)


def through_rollovers(call, pcm):
    """The indexes of the units that each of the model's sessions gets."""
    for second in pieces(pcm, 32_000):
        call.stream(second, 32_000)
        while len(call.all(fx.Reconnect)) == len(call.all(Open)):
            assert len(call.all(Open)) < 50, "it rolls over for ever"
            call(ev.WorkerReady(call.capabilities))
            call.acknowledge()
    sessions = []
    for effect in call.all(Open | Slice):
        sessions.append([]) if isinstance(effect, Open) else sessions[-1].append(effect.index)
    return sessions


@pytest.mark.parametrize("room", [silence(1), tone(1, level=0.03)], ids=["silent", "humming"])
def test_a_duplex_model_is_not_reopened_in_mid_sentence_or_just_after_it(room):
    call = Stepped(replace(DUPLEX, context_tokens=20 * 13))
    assert through_rollovers(call, room * 13 + tone(3) + room * 5) == [[*range(19)], [19, 20]]


@pytest.mark.parametrize(("seconds", "warned"), [(19, False), (60, True)])
def test_a_turn_is_kept_whole_if_it_fits_the_context_and_else_loses_its_start(seconds, warned):
    call = Stepped(replace(TURN_BASED, context_tokens=20 * 13))
    call(ev.Configure(turn_detection=None))
    sessions = through_rollovers(call, tone(seconds))
    assert max(map(len, sessions)) <= 20 and sessions[-1][-10:] == [*range(seconds - 10, seconds)]
    assert ("turn_too_long" in call.codes(fx.Notice)) == warned


@pytest.mark.parametrize(("hidden_prompt", "per_unit"), [(0, 25), (400, 13), (1000, 13)])
def test_rollovers_end_when_the_worker_counts_more_than_it_declared(hidden_prompt, per_unit):
    call, used = Stepped(replace(TURN_BASED, context_tokens=1000)), hidden_prompt
    call(ev.Configure(turn_detection=None))
    effects = call(ev.Audio(tone(100)))
    for effect in effects:
        assert len(effects) < 3000, "it rolls over for ever"
        if isinstance(effect, fx.Reconnect):
            effects += call(ev.WorkerReady(call.capabilities))
            used = hidden_prompt
        elif isinstance(effect, Slice):
            effects += call(Done(effect.index, context_tokens=(used := used + per_unit)))
    assert [report.index for report in call.all(fx.UnitReport)] == [*range(100)]


def test_losses_with_good_replies_between_them_do_not_add_up_and_the_picture_goes_along():
    call = Stepped(TURN_BASED)
    for picture in range(1, 6):
        for event in (ev.Frame(picture), ev.AddItem(Turn("", "user", "This?")), ev.Respond()):
            call(event)
        call.acknowledge()
        call(ev.WorkerLost("killed"))
        assert kinds(call(ev.WorkerReady(TURN_BASED)), Slice)[-1].base == picture
        call.acknowledge()
        call(Output(0, text="Yes.", end_of_turn=True))
    assert [ended.status for ended in call.all(fx.ReplyEnded)] == ["completed"] * 5
