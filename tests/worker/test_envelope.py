import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from duplex import Capabilities
from gateway.worker.envelope import Normaliser
from gateway.worker.metadata import EnvelopeError
from tests.support.media import near, noise, opened, pieces, samples

WAVE = torch.tensor([0.0, 0.5, -0.5, 0.25])
PCM = [0, 16384, -16384, 8192]


def output(envelope, normaliser=None):
    return (normaliser or Normaliser(Capabilities())).normalise(envelope)[0]


@pytest.mark.parametrize(
    "audio",
    [
        WAVE,
        WAVE.half(),
        WAVE.bfloat16(),
        WAVE.double().numpy(),
        WAVE.clone().requires_grad_(),
        WAVE[None],
        WAVE[None, None],
        WAVE[:, None],
        torch.stack([WAVE * 1.5, WAVE * 0.5]),
        torch.stack([WAVE * 1.5, WAVE * 0.5], dim=1),
        np.int16(PCM),
        np.int16(PCM).tobytes(),
        [WAVE[:1], None, torch.empty(0), np.int16(PCM[1:3]).tobytes(), WAVE[3:].numpy()],
    ],
    ids=range(13),
)
def test_every_form_of_audio_gives_the_same_samples(audio):
    assert list(samples(output({"payload": {"audio": audio}}).pcm)) == PCM


@pytest.mark.parametrize("audio", [None, [], b"", torch.empty(0), torch.empty(1, 1, 0), torch.empty(0, 2)])
def test_empty_audio_is_no_audio(audio):
    assert output({"audio": audio}).pcm == b""


@pytest.mark.parametrize(
    ("envelope", "words"),
    [
        ({"audio": torch.zeros(3, 50)}, r"Tensor of shape \(3, 50\)"),
        ({"audio": torch.zeros(5, dtype=torch.int64)}, "torch.int64"),
        ({"audio": torch.tensor(0.5)}, r"shape \(\)"),
        ({"audio": "hello"}, "a str as audio"),
        ({"audio": [0.1, 0.2]}, "a float as audio"),
        ({"audio": torch.tensor([float("nan")])}, "NaN"),
        ({"image": torch.zeros(7, 7, 7)}, "as image"),
        ({"text": 5}, "payload.text"),
        ({"audo": WAVE}, "'audo'"),
        ({"payload": [1]}, "payload must be a mapping"),
        (WAVE, "must yield mappings"),
    ],
)
def test_anything_else_is_an_error_that_names_it(envelope, words):
    with pytest.raises(EnvelopeError, match=words):
        output(envelope)


def test_equal_deltas_are_not_mistaken_for_repeats():
    a, b, c, normaliser = *(noise(0.1, seed=seed) for seed in range(3)), Normaliser(Capabilities())
    assert b"".join(output({"audio": chunk}, normaliser).pcm for chunk in (a, b, b, b"", c)) == a + b + b + c


def test_odd_byte_counts_carry_over():
    normaliser = Normaliser(Capabilities())
    sent = [output({"audio": chunk}, normaliser).pcm for chunk in pieces(noise(1), 4063)]
    assert b"".join(sent) == noise(1) and not any(len(pcm) % 2 for pcm in sent)


@given(st.lists(st.integers(0, 300), min_size=1, max_size=12), st.sampled_from(["list", "tensor", "bytes"]))
def test_a_growing_reply_sends_each_sample_once(lengths, form):
    normaliser, pcm = Normaliser(Capabilities(audio_mode="cumulative")), noise(sum(lengths) / 16_000)
    chunks = list(torch.tensor(samples(pcm) / 32768).split(lengths))
    for _reply in range(2):
        sent = b""
        for count in range(1, len(chunks) + 1):
            grown = {
                "list": chunks[:count],
                "tensor": torch.cat(chunks[:count])[None],
                "bytes": pcm[: 2 * sum(lengths[:count])],
            }
            sent += output({"audio": grown[form], "end_of_turn": count == len(chunks)}, normaliser).pcm
        assert sent == pcm


def test_cumulative_audio_that_shrinks_is_an_error():
    normaliser = Normaliser(Capabilities(audio_mode="cumulative"))
    output({"audio": WAVE}, normaliser)
    with pytest.raises(EnvelopeError, match="cumulative"):
        output({"audio": WAVE[:2]}, normaliser)


def test_pictures_and_actions_are_attached_and_trajectories_stay():
    red = torch.zeros(3, 16, 24)
    red[0] = 1
    payload = {
        "image": red,
        "video": [Image.new("RGB", (8, 8), "red")] * 2,
        "action": torch.eye(2),
        "trajectory": WAVE,
    }
    attached = output(payload).attachments
    assert set(attached) == {"image", "video", "action"} and attached["action"] == [[1, 0], [0, 1]]
    assert opened(attached["image"]).size == (24, 16)
    assert all(
        near(opened(jpeg).getpixel((1, 1)), (255, 0, 0)) for jpeg in [attached["image"], *attached["video"]]
    )


def test_metadata_passes_without_internal_and_with_tensors_described():
    metadata = {
        "audio": {"sample_rate": np.int64(22_050), "audiox_task": None, "extra": (1, 2)},
        "transfer": {"controls": {"depth": torch.zeros(2, 3)}},
        "mine": "anything",
        "internal": {"secret": object()},
    }
    made = output({"payload": {"audio": WAVE}, "metadata": metadata})
    assert made.rate == 22_050
    assert made.metadata == {
        "audio": {"sample_rate": 22_050, "audiox_task": None, "extra": [1, 2]},
        "transfer": {"controls": {"depth": {"shape": [2, 3], "dtype": "float32"}}},
        "mine": "anything",
    }


@pytest.mark.parametrize(
    ("field", "good", "bad"),
    [
        ("audio.sample_rate", 1, [0, True, 1.5, "8000"]),
        ("audio.audiox_task", "t2a", ["", 3]),
        ("video.fps", 0.5, [0, True, False, "30", float("nan")]),
        ("video.video_fps_multiplier", 2, [0, 1.0]),
        ("video.shape", (1, 2), [[0], [True], "12", 5]),
        ("actions.raw_action_dim", 7, [-1]),
        ("actions.action_mode", "policy", [""]),
        ("actions.domain_id", -3, [False, 1.0]),
        ("transfer.controls", {"edge": WAVE}, [{"edge": [1]}, {1: WAVE}, [WAVE]]),
        ("transfer.hints", ["edge"], [[1], "edge"]),
        ("text.text_output", "", [1]),
        ("text.think_text", "hm", [b"hm"]),
        ("common.action_only_output", False, [0]),
    ],
)
def test_known_metadata_is_checked(field, good, bad):
    group, name = field.split(".")
    assert name in output({"payload": {}, "metadata": {group: {name: good}}}).metadata[group]
    for value in bad:
        with pytest.raises(EnvelopeError, match=f"metadata.{field} must be"):
            output({"payload": {}, "metadata": {group: {name: value}}})
    with pytest.raises(EnvelopeError, match=f"metadata.{group} must be a mapping"):
        output({"payload": {}, "metadata": {group: [good]}})
