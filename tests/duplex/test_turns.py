import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from duplex import Capabilities, Cue, Prompt, Slice
from duplex import effects as fx
from duplex import events as ev
from duplex.config import VoiceDetection
from duplex.contract import Output
from gateway.models.silero import Silero, packaged_model
from tests.support.media import noise, pieces, samples, silence, speech, tone
from tests.support.stepped import TURN_BASED, Stepped

TALK = silence(0.7) + tone(0.9) + silence(0.2) + tone(0.4) + silence(1.3)


@pytest.fixture(scope="module")
def silero():
    return Silero(packaged_model())


def requests(call):
    return call.all(Slice | Cue | Prompt)


def scaled(pcm, gain):
    return (samples(pcm) * gain).astype("<i2").tobytes()


@given(st.integers(20, 40_000))
def test_any_chunking_gives_the_same_short_units_and_cues(chunk):
    one, other = Stepped(TURN_BASED), Stepped(TURN_BASED)
    one.stream(TALK, 2 * chunk)
    other.stream(TALK, len(TALK))
    # Words are not asked for at a pause if the turn has ended before the request could be sent.
    needed = [[r for r in requests(call) if getattr(r, "kind", "") != "paused"] for call in (one, other)]
    assert needed[0] == needed[1] and all(each in requests(one) for each in requests(other))


def test_gathering_audio_as_far_as_the_session_allows_delays_nothing():
    def timeline(gather):
        call, held, moments = Stepped(TURN_BASED), b"", []
        for number, piece in enumerate(pieces(TALK, 160)):
            held += piece
            if not gather or len(held) // 2 >= call.session.missing_samples:
                call.stream(held, len(held))
                held = b""
            moments += [number] * (len(requests(call)) - len(moments))
        return moments

    assert timeline(gather=True) == timeline(gather=False)


def test_a_turn_does_not_wait_for_the_second_to_run_out():
    call = Stepped(TURN_BASED)
    call.stream(TALK)
    started, _, paused, committed = call.all(Cue)
    assert [cue.kind for cue in call.all(Cue)] == ["started", "paused", "paused", "committed"]
    assert started.start == pytest.approx(0.4 * 16_000, abs=512)
    # So the transcription made at the last pause can be used as it is.
    assert (paused.start, paused.end) == (committed.start, committed.end)
    before_prompt = requests(call)[: requests(call).index(call.all(Prompt)[0])]
    heard = b"".join(unit.pcm for unit in before_prompt if isinstance(unit, Slice))
    assert TALK.startswith(heard) and len(heard) / 32_000 == pytest.approx(2.7, abs=0.05)


def test_a_model_without_short_units_gets_only_whole_ones():
    call = Stepped(Capabilities(duplex=False))
    call.stream(TALK)
    assert {len(unit.pcm) for unit in call.all(Slice)} == {32_000} and call.all(Prompt)


def test_the_model_sees_the_frame_from_the_moment_speech_began():
    call = Stepped(Capabilities(duplex=False, short_units=True, composites=False))
    for picture, sound in (("before", silence(0.6)), ("now", tone(0.2))):
        call(ev.Frame(picture))
        call.stream(sound)
    assert [unit.base for unit in call.all(Slice)] == ["before", "now"]


def test_speech_does_not_interrupt_a_duplex_model_unless_asked():
    call = Stepped()
    call(Output(0, tone(10), 16_000))
    call.stream(tone(1))
    assert not call.all(fx.Silenced)
    call(ev.Configure(turn_detection=VoiceDetection()))
    call.stream(tone(0.2))
    assert call.all(fx.ReplyEnded)[0].reason == "turn_detected"


def test_a_turn_that_may_not_interrupt_is_answered_afterwards():
    call = Stepped(TURN_BASED)
    call(ev.Configure(turn_detection=VoiceDetection(interrupts=False)))
    call.stream(TALK + TALK)
    assert len(call.all(Prompt)) == 1
    call(Output(0, end_of_turn=True))
    assert len(call.all(Prompt)) == 2


def test_endless_speech_is_committed_at_the_limit():
    call = Stepped(TURN_BASED)
    call.stream(tone(125), 32_000)
    (committed,) = [cue for cue in call.all(Cue) if cue.kind == "committed"]
    assert 119 < (committed.end - committed.start) / 16_000 <= 120


def test_voice_detection_without_a_detector_is_refused_by_name():
    call = Stepped(TURN_BASED, meter=None)
    call(ev.Configure({"instructions": "Hi"}, VoiceDetection()))
    assert [news.feature for news in call.all(fx.Unsupported)] == ["turn_detection"]
    assert call.session.config.persona.instructions == "Hi"


def replying(silero, reply):
    call = Stepped(TURN_BASED, meter=silero.meter)
    call(ev.Respond())
    call(Output(0, reply, 16_000))
    return call


@pytest.mark.parametrize("words", ["stop", "france", "story"])
def test_real_speech_stops_a_reply_within_200_ms(silero, words):
    call = replying(silero, speech("story") * 5)
    call.stream(silence(1.3))
    onset = int(np.argmax(np.abs(samples(speech(words))) > 2000))
    call.stream(speech(words)[: 2 * (onset + 3200)])
    assert call.all(fx.ReplyEnded)[0].reason == "turn_detected"


def test_a_click_does_nothing(silero):
    call = replying(silero, speech("story"))
    call.stream(silence(0.5) + noise(0.05) + silence(1))
    assert not call.all(fx.SpeechStarted)


def test_the_models_own_echo_does_not_interrupt_it(silero):
    reply = (speech("story") + speech("france") + speech("see")) * 2
    leak = silence(0.15) + scaled(reply, 0.1) + silence(1)
    call = replying(silero, reply)
    call.stream(leak)
    assert not call.all(fx.SpeechStarted)
    call.stream(leak)  # With nothing playing, the same sound is a quiet speaker.
    assert call.all(fx.SpeechStarted)


def test_with_no_echo_a_quiet_voice_can_interrupt(silero):
    call = replying(silero, speech("story") * 5)
    call.stream(silence(2) + scaled(speech("stop"), 0.05)[:16_000])
    assert call.all(fx.Silenced)


def test_silero_exports_agree(silero):
    streaming = Silero(packaged_model().with_name("silero_vad_16k_op15.onnx")).meter()
    pcm = speech("see")[: 1024 * 24]
    one_by_one = [p for window in pieces(pcm, 1024) for p in streaming(window)]
    assert silero.meter()(pcm) == pytest.approx(one_by_one, abs=0.01) and max(one_by_one) > 0.9
