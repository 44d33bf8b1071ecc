import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import WhisperFeatureExtractor

from duplex import Cue, Persona, Turn, Unit
from duplex.input.recent_media import RecentMedia
from duplex_codecs.pcm import to_floats
from gateway.models.cascade.clauses import Clauses
from gateway.models.cascade.history import as_shown
from gateway.models.cascade.piper import Piper, Voice
from gateway.models.smart_turn import SAMPLES, SmartTurn, log_mel
from tests.support.media import level, rms, silence, speech
from tests.support.servers import TURN_MODEL


def split(tokens, max_sentences=None):
    clauses = Clauses(max_sentences)
    return [piece for token in tokens for piece in clauses.feed(token)] + clauses.flush()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Well, it is red. Very red!", ["Well,", " it is red.", " Very red!"]),
        ("Dr. Who paid 1,000.50 in 1963. Yes.", ["Dr. Who paid 1,000.50 in 1963.", " Yes."]),
        ("one two three four five six seven eight", ["one two three four five six", " seven eight"]),
    ],
)
def test_pieces_end_where_a_speaker_would_breathe(text, expected):
    assert split(text) == expected


def test_sentences_are_capped():
    assert split(["One. Two. Three."], max_sentences=2) == ["One.", " Two."]


@given(st.lists(st.text("ab 1.,!\n", max_size=6), max_size=30))
def test_no_text_is_lost(tokens):
    assert "".join(split(tokens)).strip() == "".join(tokens).strip()


def test_a_sentence_always_sounds_the_same():
    voice = Voice("en_US-ljspeech-medium")
    first, second = (voice.speak("The shape is blue.", None) for _ in range(2))
    assert first == second and rms(first) > 1000


def test_names_and_the_language_choose_the_voice():
    piper = Piper("en_US-ljspeech-medium,butler=en_US-john-medium")

    def sound(name, language="en"):
        return piper.speak("Hello.", Persona(voice=name), language).pcm

    assert sound(None) == sound("marin") == sound("Kore") != sound("ash") == sound("butler")
    piper._all["en_US-john-medium"].language = "de"  # The model hub that the tests reach has only English.
    assert sound("marin", "de") == sound("butler", "de") != sound("butler") and not piper.speaks("fr")


def test_recent_questions_keep_what_the_camera_saw():
    history = [
        turn for n in range(5) for turn in (Turn(f"q{n}", "user", "?"), Turn(f"a{n}", "assistant", "!"))
    ]
    history += [Turn("own", "user", images=(b"own",)), Turn("q5", "user", "This?")]
    turns = as_shown(history, "Be kind.", {f"q{n}": b"%d" % n for n in range(6)})
    assert turns[0] == Turn("", "system", "Be kind.") and turns[-1].text == "This?"
    assert [image for turn in turns for image in turn.images] == [b"3", b"4", b"own"]


def test_recent_media_finds_audio_by_position_and_forgets_a_camera_that_is_off():
    media = RecentMedia()
    media.add(Unit(0, 0, level(1, 0.5) + silence(0.5), base=b"picture"))
    media.add(Unit(1, 8000, level(2)))
    assert (
        media.audio(Cue("committed", "", 4000, 12_000)) == level(1, 0.25) + level(2, 0.25)
        and media.seen()[0].base
    )
    media.add(Unit(2, 4 * 16_000, silence(1)))
    assert not media.seen()


def test_the_turn_model_gets_whispers_features_and_hears_a_cut_off_sentence():
    samples = np.resize(to_floats(speech("story")), SAMPLES)
    extractor = WhisperFeatureExtractor(chunk_length=8)
    theirs = extractor(samples, sampling_rate=16_000, do_normalize=True, return_tensors="np").input_features[
        0
    ]
    assert np.abs(log_mel(samples) - theirs).max() < 0.001
    model, question = SmartTurn(TURN_MODEL), speech("france")
    assert model.probability(question) > 0.5 > model.probability(question[:28_000])
