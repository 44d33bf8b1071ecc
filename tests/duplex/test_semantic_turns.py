"""`semantic_vad` and speaking unasked, on a stepped clock."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from duplex import Cue, Prompt, Turn
from duplex import effects as fx
from duplex import events as ev
from duplex.config import VoiceDetection
from duplex.contract import Output, Transcript
from duplex.input.turn_signals import ending, is_backchannel
from tests.support.media import silence, tone
from tests.support.stepped import TURN_BASED, Stepped

WITH_WORDS = replace(TURN_BASED, features=TURN_BASED.features | {"partial_transcripts"})


def semantic(capabilities=WITH_WORDS, eagerness="medium"):
    call = Stepped(capabilities)
    call(ev.Configure(turn_detection=VoiceDetection(eagerness=eagerness)))
    return call


def say(call, words, probability=0.9, seconds=0.4):
    """Speech, the start of a pause, and what the worker and the turn model make of it once they are asked."""
    call.stream(tone(seconds))
    call.spoke_until = call.now
    call.stream(silence(0.14))
    cue = call.all(Cue)[-1]
    assert cue.kind == "paused"
    if words is not None:
        call(Transcript(cue.item_id, words, partial_to=cue.end))
    if not call.all(fx.SpeechStarted):
        return  # So far it is only an aside.
    for _ in range(30):
        call.stream(silence(0.02))
        if asked := [request for request in call.all(fx.JudgeTurn) if request.end == cue.end]:
            break
    assert [len(request.pcm) for request in asked] == [2 * (cue.end - cue.start)]
    assert any(asked[0].pcm[-6000:]) and not any(asked[0].pcm[-3000:])
    call(ev.TurnJudged(cue.end, probability))


def silence_until_turn_ends(call):
    started = call.spoke_until
    while not (call.all(fx.SpeechStopped) and call.all(Cue)[-1].kind == "committed"):
        call.stream(silence(0.02))
        assert call.now < started + 10
    return call.now - started


def replying(call, seconds=10):
    call(ev.AddItem(Turn("", "user", "A story, please.")))
    call(ev.Respond())
    call(Output(call.all(Prompt)[-1].epoch, tone(seconds, level=0.01), 16_000, "Once upon a time."))
    call.stream(silence(0.5))
    return call


@pytest.mark.parametrize(
    ("words", "probability", "eagerness", "wait_s"),
    [
        ("What is the time?", 0.9, "medium", 0.28),
        ("It is four one seven.", 0.9, "medium", 1.2),
        ("It is anna@example.", 0.9, "medium", 1.2),
        ("What do you see?", 0.04, "medium", 0.6),
        ("Can you tell me the,", 0.99, "medium", 2),
        ("How long does it take to?", 0.9, "high", 1),
        ("I need to buy.", 0.1, "low", 4),
        ("Tell me a joke.", None, "medium", 1.2),
        (None, 0.9, "medium", 2),
    ],
)
def test_sound_and_words_set_the_wait(words, probability, eagerness, wait_s):
    call = semantic(eagerness=eagerness)
    say(call, words, probability, seconds=0.88)
    assert silence_until_turn_ends(call) == pytest.approx(wait_s, abs=0.06)


def test_a_pause_too_short_to_end_the_turn_is_not_judged():
    call = semantic()
    call.stream((tone(0.5) + silence(0.24)) * 3)
    assert [cue.kind for cue in call.all(Cue)].count("paused") == 3 and not call.all(fx.JudgeTurn)


def test_a_verdict_is_dropped_if_the_user_goes_on_before_it():
    call = semantic()
    call.stream(tone(0.5) + silence(0.35) + tone(0.1))
    assert [type(effect) for effect in call.all(fx.JudgeTurn | fx.DropVerdict)] == [
        fx.JudgeTurn,
        fx.DropVerdict,
    ]


def test_without_transcripts_the_sound_alone_decides():
    call = semantic(TURN_BASED)
    say(call, None, 0.9, seconds=1)
    assert silence_until_turn_ends(call) == pytest.approx(0.28, abs=0.06)


def test_a_short_pause_after_a_first_word_does_not_end_the_turn():
    call = semantic()
    say(call, "Stop.")
    assert silence_until_turn_ends(call) == pytest.approx(0.6, abs=0.06)


def test_a_dictated_number_is_one_turn():
    call = semantic()
    for words in ("417.", "417 293.", "417 293 8650."):
        say(call, words, seconds=1)
        call.stream(silence(0.66))
    assert not call.all(Prompt)
    silence_until_turn_ends(call)
    assert len(call.all(fx.SpeechStarted)) == len(call.all(Prompt)) == 1


def test_a_hesitation_is_one_turn_and_nothing_is_stored_or_run_before_its_end():
    call = semantic()
    say(call, "I would like to know the name of the...")
    call.stream(silence(1.2))
    stale = call.all(Cue)[-1]
    call.stream(tone(0.5) + silence(0.3))
    call(Transcript(stale.item_id, "Is that all?", partial_to=stale.end))
    call(ev.TurnJudged(stale.end, 1.0))
    assert not call.all(fx.ItemAdded | Prompt)
    silence_until_turn_ends(call)
    assert len(call.all(fx.SpeechStarted)) == len(call.all(Prompt)) == 1


@pytest.mark.parametrize("words", ["Yeah.", "Mm-hmm.", "(coughs)", "Ha ha ha!", "Oh, okay.", "", "嗯", None])
def test_a_backchannel_only_softens_the_reply_for_a_moment(words):
    call = replying(semantic())
    say(call, words)
    call.stream(silence(3))
    assert [ducked.soft for ducked in call.all(fx.Ducked)] == [True, False]
    assert not call.all(fx.SpeechStarted | fx.Silenced | fx.ReplyEnded | fx.TranscriptGrew | fx.JudgeTurn)
    assert len(call.all(Prompt)) == len(call.all(fx.ItemAdded)) == 1


@pytest.mark.parametrize("late_s", [0, 3])
@pytest.mark.parametrize(
    "words", ["Stop.", "No.", "Yeah, but why?", "Стоп!", "等一下", "That one.", "Help!", "Tuesday."]
)
def test_short_speech_that_means_more_interrupts_however_late_its_words_come(words, late_s):
    call = replying(semantic())
    say(call, None)
    cue = call.all(Cue)[-1]
    call.stream(silence(late_s))
    call(Transcript(cue.item_id, words, partial_to=cue.end))
    call.stream(silence(2))
    assert [ended.status for ended in call.all(fx.ReplyEnded)] == ["cancelled"]
    assert not call.all(fx.Ducked)[-1].soft and len(call.all(Prompt)) == 2
    assert (call.all(Cue)[-1].kind, call.all(Cue)[-1].start) == ("committed", cue.start)


@pytest.mark.parametrize(("max_ahead_ms", "ends_after_s"), [(None, 0.85), (400, 1.3)])
def test_a_sentence_pauses_the_reply_and_then_ends_it_with_no_words_at_all(max_ahead_ms, ends_after_s):
    call = semantic()
    call(ev.Configure(max_ahead_ms=max_ahead_ms))
    replying(call).stream(tone(ends_after_s - 0.15))
    assert call.all(fx.Ducked)[-1].paused and not call.all(fx.Silenced)
    call.stream(tone(0.15))
    assert [ended.status for ended in call.all(fx.ReplyEnded)] == ["cancelled"] and call.all(fx.SpeechStarted)


@pytest.mark.parametrize("verdict_after_s", [1, None])
def test_the_reply_stays_quiet_while_an_aside_is_in_doubt_but_not_for_ever(verdict_after_s):
    call = replying(semantic(), seconds=30)
    say(call, None)
    cue, sent = call.all(Cue)[-1], len(call.all(fx.Speech))
    call.stream(silence(verdict_after_s or 2))
    assert len(call.all(fx.Speech)) == sent and call.all(fx.Ducked)[-1].soft
    if verdict_after_s:
        call(Transcript(cue.item_id, "Yeah.", partial_to=cue.end))
    call.stream(silence(0.3))
    assert len(call.all(fx.Speech)) > sent and not call.all(fx.Ducked)[-1].soft
    call.stream(silence(9))
    call(ev.Tick())
    assert len(call.all(Prompt)) == (1 if verdict_after_s else 2)


def test_an_aside_that_could_not_be_transcribed_is_a_turn():
    call = replying(semantic())
    say(call, None)
    call(Transcript((cue := call.all(Cue)[-1]).item_id, "", cue.end, failure="The server is down."))
    assert call.all(fx.SpeechStarted)


def test_without_transcripts_nothing_is_taken_for_a_backchannel():
    call = replying(semantic(TURN_BASED))
    call.stream(tone(0.3) + silence(2.2))
    assert [ended.status for ended in call.all(fx.ReplyEnded)] == ["cancelled"] and len(call.all(Prompt)) == 2


@pytest.mark.parametrize("rest_s", [0.3, 1.5])
def test_a_first_word_that_is_still_in_doubt_belongs_to_the_turn_that_follows(rest_s):
    call = replying(semantic())
    say(call, None)
    first = call.all(Cue)[-1]
    call.stream(silence(0.3) + tone(rest_s) + silence(0.4))
    last = call.all(Cue)[-1]
    call(Transcript(first.item_id, "Wait,", partial_to=first.end))
    call.stream(silence(2))
    (turn,) = (cue for cue in call.all(Cue) if cue.kind == "committed")
    assert (turn.start, turn.end) == (first.start, last.end)


@pytest.mark.parametrize(
    ("language", "backchannel", "word", "unfinished", "finished"),
    [
        ("en", "Oh, I see.", "Fire!", "Turn on the.", "Turn it on."),
        ("de", "Ja, genau.", "Hilfe!", "Ich komme, weil.", "Mach das Licht an."),
        ("es", "Sí, claro.", "Espera.", "Quiero ir a.", "Ya lo has."),
        ("fr", "Oui, d'accord.", "Non.", "Je voudrais du, euh.", "J'ai un an."),
        ("hi", "हाँ, ठीक है।", "रुको।", "मुझे चाय और।", "बत्ती जला दो।"),
        ("zh", "嗯嗯，好的。", "不对。", "我想去，然后。", "请开灯。"),  # noqa: RUF001
        ("ja", "うん、なるほど。", "待って。", "電気を。", "電気をつけて。"),
        ("ko", "네, 맞아요.", "잠깐.", "불을 켜고 그리고.", "불을 켜 주세요."),
        ("sv", "Mm.", "Yes.", "Jag vill ha...", "Det är vår tur, is."),
    ],
)
def test_each_language_has_its_own_lists_or_none(language, backchannel, word, unfinished, finished):
    assert is_backchannel(backchannel, language) and not is_backchannel(word, language)
    assert (ending(unfinished, language), ending(finished, language)) == ("open", "plain")


@pytest.mark.parametrize("is_set", [True, False])
def test_the_wait_follows_the_language_that_is_set_or_else_detected(is_set):
    call = Stepped(replace(WITH_WORDS, features=WITH_WORDS.features | {"transcription"}))
    call(ev.Configure({"language": "de"} if is_set else {}, VoiceDetection(eagerness="medium")))
    say(call, None, seconds=0.88)
    cue = call.all(Cue)[-1]
    call(Transcript(cue.item_id, "Mach das Licht an.", cue.end, language="en" if is_set else "de"))
    assert silence_until_turn_ends(call) < 0.4


def test_a_yes_just_before_the_end_of_a_question_answers_it():
    call = semantic()
    call(ev.AddItem(Turn("", "user", "A table, please.")))
    call(ev.Respond())
    call(Output(0, tone(3, level=0.01), 16_000, "Shall I book it now?", end_of_turn=True))
    call.stream(silence(2))
    say(call, "Yes.")
    silence_until_turn_ends(call)
    assert len(call.all(Prompt)) == 2


def test_a_yes_at_the_very_end_of_a_reply_answers_it():
    call = replying(semantic(), seconds=0.8)
    call(Output(0, end_of_turn=True))
    say(call, "Yes.")
    silence_until_turn_ends(call)
    assert len(call.all(Prompt)) == 2


@pytest.mark.parametrize("eagerness", [None, "medium"])
def test_going_on_before_the_reply_is_heard_gets_one_answer_to_both_parts(eagerness):
    call = semantic(eagerness=eagerness)
    for _ in range(2):
        call.stream(tone(0.5) + silence(2.1))
    assert [turn.role for turn in call.all(Prompt)[-1].history] == ["user", "user"]
    assert [ended.status for ended in call.all(fx.ReplyEnded)] == ["cancelled"] and not call.all(fx.Ducked)


@pytest.mark.parametrize("eagerness", [None, "medium"])
def test_a_turn_whose_audio_stops_still_ends(eagerness):
    call = semantic(eagerness=eagerness)
    call.stream(tone(0.5))
    call(ev.Tick(), at=1.6)
    assert not call.all(Prompt)
    call(ev.Tick(), at=1.8)
    assert len(call.all(Prompt)) == 1 and call.all(Cue)[-1].end == 8000


def test_a_model_speaks_up_once_and_only_when_nobody_speaks():
    call = Stepped(TURN_BASED)
    call.stream(tone(0.5))
    call(Output(0, speak_up="a cat"))
    call.stream(silence(0.6))
    call(Output(0, tone(2, level=0.01), 16_000, end_of_turn=True))
    call.stream(silence(1.9))
    assert [prompt.note for prompt in call.all(Prompt)] == [""]
    call.stream(silence(5))
    assert [prompt.note for prompt in call.all(Prompt)] == ["", "a cat"]


@pytest.mark.parametrize(("tag", "language", "warned"), [("en-US", "en", False), ("tlh", None, True)])
def test_a_language_is_a_bcp_47_tag_and_an_unknown_one_costs_only_itself(tag, language, warned):
    features = TURN_BASED.features | {"transcription"}
    call = Stepped(replace(TURN_BASED, features=features, languages=frozenset({"en"})))
    call(ev.Configure({"language": tag, "instructions": "Hi"}))
    persona = call.session.config.persona
    assert (persona.language, persona.instructions, bool(call.all(fx.Unsupported))) == (
        language,
        "Hi",
        warned,
    )


def test_an_overload_warning_names_only_what_was_shed():
    call = Stepped(replace(TURN_BASED, composites=False))
    for second in range(5):
        call(ev.Frame(b"picture"))
        call(ev.Audio(silence(1)), at=second + 1)
    assert [notice.message for notice in call.all(fx.Notice)] == [
        "The model is behind; its answers come late."
    ]


def test_a_picture_item_a_second_leaves_the_words():
    call = replying(Stepped(TURN_BASED))
    call(Output(0, end_of_turn=True))
    for _ in range(300):
        call(ev.AddItem(Turn("", "user", images=(b"picture",))))
    call(ev.Respond())
    assert [turn.text for turn in call.all(Prompt)[-1].history if turn.text] == [
        "A story, please.",
        "Once upon a time.",
    ]


@given(st.text("ham (*,", max_size=199))
def test_one_real_word_makes_any_noise_an_interruption(noise):
    assert not is_backchannel(f"stop {noise}")
