"""`units` and `call` on files as people have them."""

import wave

import pytest
from PIL import Image

from tests.support.media import near, noise, opened, rms, silence, solid, tone, write_media
from tests.support.servers import command, run

COLOURS = [(255, 0, 0), (0, 255, 0), (0, 0, 255)]
FRAMES = [(tenth / 10, Image.new("RGB", (96, 64), COLOURS[tenth // 10])) for tenth in range(29)]


def beep(rate=16_000):
    """Audio in the second second only."""
    return silence(1.1, rate) + tone(0.8, rate) + silence(0.9, rate)


def units(path, *flags):
    out = path.parent / "out"
    result = run("units", path, "--out", out, *flags)
    assert (result.returncode, result.stderr) == (0, "")
    sounds = []
    for file in sorted(out.glob("*.wav")):
        with wave.open(str(file)) as wav:
            assert wav.getparams()[:4] == (1, 2, 16_000, 16_000)
            sounds.append(rms(wav.readframes(16_000)) > 1000)
    assert (out / "contact-sheet.jpg").exists()
    return sounds, [opened(file.read_bytes()) for file in sorted(out.glob("*.base.jpg"))]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("song.mp3", {"audio": "libmp3lame", "rate": 44_100, "layout": "stereo"}),
        ("voice memo.m4a", {"rate": 48_000}),
        ("prise n°2: été.flac", {"audio": "flac", "rate": 96_000, "layout": "5.1"}),
        ("phone.wav", {"audio": "pcm_mulaw", "rate": 8000}),
        ("studio.WAV", {"audio": "pcm_s24le", "rate": 22_050, "layout": "stereo"}),
    ],
)
def test_sound_without_video(tmp_path, name, options):
    assert units(write_media(tmp_path / name, beep(options["rate"]), **options)) == ([False, True, False], [])


@pytest.mark.parametrize(
    ("name", "frames", "options"),
    [
        ("clip.mp4", FRAMES, {}),
        (
            "browser.webm",
            [FRAMES[n] for n in (0, 1, 2, 7, 10, 11, 19, 20, 27)],
            {"video": "libvpx", "audio": "libopus", "live": "1"},
        ),
    ],
)
def test_video_stays_in_step_with_its_sound(tmp_path, name, frames, options):
    sounds, bases = units(write_media(tmp_path / name, beep(), frames, **options))
    assert sounds == [False, True, False]
    assert all(near(base.getpixel((5, 5)), colour, 30) for base, colour in zip(bases, COLOURS, strict=True))


def test_video_without_sound_and_a_second_run_in_the_same_folder(tmp_path):
    path = write_media(tmp_path / "mute.mp4", frames=FRAMES)
    assert units(path)[0] == [False] * 3
    assert opened((tmp_path / "out/0000.composite.jpg").read_bytes()).size == (198, 134)
    assert len(units(path, "--stack-frames", "1")[1]) == 3 and not list(tmp_path.glob("out/*.composite.jpg"))


def test_a_phones_portrait_video_comes_out_upright(tmp_path):
    sensor = Image.new("RGB", (96, 64), "blue")
    sensor.paste("red", (0, 0, 48, 64))
    _, (base,) = units(
        write_media(tmp_path / "IMG_0001.MOV", frames=[(0, sensor), (0.5, sensor)], rotation=-90)
    )
    assert base.size == (64, 96) and near(base.getpixel((32, 10)), (255, 0, 0), 30)


@pytest.mark.parametrize("verb", ["units", "call"])
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.mkdir(), "directory"),
        (lambda path: path.write_bytes(b""), "not a media file"),
        (lambda path: path.write_bytes(write_media(path, beep(), FRAMES).read_bytes()[:2000]), "cut off"),
    ],
    ids=["missing", "folder", "empty", "cut"],
)
def test_an_unreadable_file_gets_one_line(tmp_path, verb, make, cause):
    make(tmp_path / "clip.mp4")
    result = run(verb, tmp_path / "clip.mp4", "--out", tmp_path / "out")
    cause = "holds no clips" if (verb, cause) == ("call", "directory") else cause
    assert result.returncode == 1 and result.stderr.count("\n") == 1 and cause in result.stderr
    assert not (tmp_path / "out").exists()


def test_call_plays_a_video_and_writes_the_reply(tmp_path):
    path = write_media(tmp_path / "clip.mkv", noise(2.9), FRAMES, audio="flac")
    with command(tmp_path, "serve", "--worker", "echo") as server:
        result = run(
            "call",
            path,
            "--url",
            server.http,
            "--out",
            tmp_path / "reply.wav",
            "--fast",
            "--text",
            "\x1b[2Jhi",
        )
    assert result.stdout.count("base 96x64, composite 198x134") == 3, result
    assert result.stdout.endswith("You wrote:  [2Jhi\n")
    with wave.open(str(tmp_path / "reply.wav")) as wav:
        assert wav.getnframes() == 3 * 24_000


def test_a_still_picture_is_one_unit(tmp_path):
    (tmp_path / "photo.jpg").write_bytes(solid("red"))
    assert len(units(tmp_path / "photo.jpg")[1]) == 1
