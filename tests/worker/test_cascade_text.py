"""What the cascade does with text and pictures before and after its models."""

import time
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from duplex import Turn, Unit
from duplex_codecs import EncodedPicture, composite
from gateway.models.cascade import watching
from gateway.models.cascade.camera_watcher import CameraWatcher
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
        "Look out for a cat.",
        "Can you watch for a cat?",
    ],
)
def test_the_usual_ways_to_ask_for_a_watch(text):
    assert watching.requested(text) == "a cat"


@pytest.mark.parametrize(
    "text",
    ["Shout when my cat shows up.", "Keep looking for the cat, please.", "Ping me if you notice a cat"],
)
def test_the_thing_is_found_in_any_turn_that_is_known_to_ask_for_a_watch(text):
    assert watching.thing_asked_for(text) == "a cat"


@given(size=st.integers(1, 12))
@pytest.mark.parametrize(
    ("written", "spoken"),
    [
        ("**3~5**일 걸려요", "3~5일 걸려요"),
        ("# Sums\n* 2*3, 2**3 and 2 * 3 are ~6, or *-6*", " Sums\n 2*3, 2**3 and 2 * 3 are ~6, or -6"),
        ("`C#`, A* and #1 in ~~old~~ _new_ snake_case", "C#, A* and #1 in old new snake_case"),
        ("5\u338f in B\u266d, List<int>, 1<br>2, 3\U0001f34e5", "5\u338f in B\u266d, List<int>, 1 2, 3 5"),
    ],
)
def test_taking_out_markup_changes_no_number_sign_or_name(written, spoken, size):
    speakable = Speakable(is_spoken=True)
    assert "".join(map(speakable.feed, pieces(written, size))) + speakable.flush() == spoken


@pytest.mark.parametrize(
    ("language", "first", "second"),
    [
        ("de", "Am 13. Mai bzw. später.", " Gut."),
        ("es", "La Sra. Ruiz llegó.", " ¿Y tú?"),
        ("fr", "M. Blanc est là.", " Bien."),
        ("hi", "यह लाल है।", " ठीक।"),
        ("zh", "它是红色的。", "很大。"),
        ("ja", "赤いです。", "大きいです。"),
        ("ko", "빨간색입니다.", " 큽니다."),
    ],
)
def test_sentences_end_as_they_do_in_the_language(language, first, second):
    clauses = Clauses(None, language)
    assert [piece for letter in first + second for piece in clauses.feed(letter)] + clauses.flush() == [
        first,
        second,
    ]


@pytest.mark.parametrize("scans_parts", [True, False])
def test_a_still_scene_is_searched_again_and_again_but_ever_less_often(scans_parts):
    looks, frame = [], shape("red")
    watcher = CameraWatcher(SimpleNamespace(sees=lambda image, _: looks.append((second, image))), scans_parts)
    watcher.watch("a cat")
    for second in range(70):
        watcher.look(Unit(second, 16_000 * second, b"", frame))
        while watcher.is_busy:
            time.sleep(0.001)
    watcher.close()
    assert [second for second, image in looks if image == frame] == [0, 2, 6, 14, 30, 60]
    assert len({EncodedPicture(image).size[0] // 10 for _, image in looks}) == (3 if scans_parts else 1)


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
