"""What the cascade does with text and pictures before and after its models."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from duplex import Turn, Unit
from duplex_codecs import EncodedPicture, composite
from gateway.models.cascade import watching
from gateway.models.cascade.clauses import Clauses
from gateway.models.cascade.speakable import Speakable
from gateway.prompts.turn_images import COMPOSITE_NOTE, with_images
from tests.support.media import encoded, pieces, shape, shape_image, with_stop_sign

WRITTEN = (
    f"<think>A <b> plan\n{'hmm ' * 40}</think>It is **red** \U0001f44d\U0001f3fd, "
    "see [the chart](https://a.b/c_d) or https://e.f now: 2 < 3 [sic] at 5\u00b0"
)


@given(st.integers(1, 60))
def test_only_the_words_are_spoken_however_the_stream_is_cut(size):
    speakable = Speakable(is_spoken=True)
    spoken = "".join(map(speakable.feed, pieces(WRITTEN, size))) + speakable.flush()
    assert " ".join(spoken.split()) == "It is red , see the chart or now: 2 < 3 [sic] at 5\u00b0"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Ms. Lee met Prof. Roy. Good.", ["Ms. Lee met Prof. Roy.", " Good."]),
        ("The shape is red. It is big. The shape is red. More.", ["The shape is red.", " It is big."]),
    ],
)
def test_titles_end_no_sentence_and_a_repeat_ends_the_reply(text, expected):
    clauses = Clauses(max_sentences=4)
    assert [piece for letter in text for piece in clauses.feed(letter)] + clauses.flush() == expected


@pytest.mark.parametrize(
    "text",
    [
        "Tell me when you see a cat",
        "Could you let me know if you spot a cat, please?",
        "Let me know when a cat appears.",
        "If you see a cat, tell me.",
        "Keep an eye out for my cat!",
        "Tell me when there's a cat in the picture.",
    ],
)
def test_the_usual_ways_to_ask_for_a_watch(text):
    assert watching.requested(text) == "a cat"


@pytest.mark.parametrize("cell_count", [1, 2, 3, 4, 6])
def test_a_turn_gets_only_the_pictures_in_which_something_changed(cell_count):
    def tiled(last):
        return composite(
            [EncodedPicture(each) for each in [shape("red")] * (cell_count - 1) + [last]], 448 * 448
        )

    still, glimpse = tiled(shape("red")), tiled(encoded(with_stop_sign(shape_image("red"))))
    units = [Unit(0, 0, b"", shape("red"), each) for each in (still, glimpse, still)]
    shown = with_images(Turn("", "user", "What was that?"), [*units, Unit(0, 0, b"", shape("blue"))])
    assert shown.images == (shape("red"), glimpse, shape("blue")) and shown.text.startswith(COMPOSITE_NOTE)
    assert with_images(Turn("", "user", "?"), units[::2]) == Turn("", "user", "?", (shape("red"),))


@pytest.mark.parametrize(
    "text",
    [
        "Let me know if there is a cheaper flight",
        "Do you see any free tables on Friday?",
        "Tell me when the war ended.",
    ],
)
def test_an_ordinary_question_is_no_request_to_watch(text):
    assert watching.requested(text) is None


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("<thinking>A plan.</thinking>Look. ![a cat](cat.png)", ["Look."]),
        ('She said "go."', ['She said "go."']),
        ("Mail front_desk@shop.example.org", ["Mail front_desk@shop.example.org"]),
        ("यह लाल है। यह बड़ा है।", ["यह लाल है।", "यह बड़ा है।"]),
    ],
)
def test_pieces_are_whole_and_as_written_when_they_come_letter_by_letter(written, expected):
    speakable, clauses = Speakable(is_spoken=True), Clauses(None)
    found = [piece for letter in written for piece in clauses.feed(speakable.feed(letter))]
    found += clauses.feed(speakable.flush()) + clauses.flush()
    assert [piece.strip() for piece in found if piece.strip()] == expected
