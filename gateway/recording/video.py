"""A recording as an MP4: the camera, both voices, and captions under the image."""

import textwrap
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from duplex_codecs import EncodedPicture, MediaError
from gateway.base.errors import UserError
from gateway.recording.timeline import RecordedCall
from gateway.recording.voice import AUDIO_RATE, Caption

FPS = 10
CAMERA = (960, 540)
FONT_SIZE = 22
LINE_HEIGHT = 28
MARGIN = 16
SIZE = (CAMERA[0], CAMERA[1] + 4 * LINE_HEIGHT + 2 * MARGIN)
LINGER_S = 3
CAPTION_CHARACTERS = 300
# Pillow's own font has no accented letters.
SYSTEM_FONTS = ("DejaVuSans.ttf", "NotoSans-Regular.ttf", "Arial.ttf")
BACKGROUND = "#14171c"

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont


def write_video(call: RecordedCall, out: Path, font_file: Path | None = None) -> None:
    try:
        font = ImageFont.truetype(font_file, FONT_SIZE) if font_file else _system_font()
    except OSError as error:
        raise UserError(f"--font {font_file}: not a TrueType or OpenType file") from error
    with out.open("wb") as file, av.open(file, "w", "mp4") as container:
        video = container.add_stream("libx264", FPS, {"preset": "veryfast"}, width=SIZE[0], height=SIZE[1])
        audio = container.add_stream("aac", AUDIO_RATE, layout="mono")
        for tick, picture in enumerate(_pictures(call, font)):
            frame = av.VideoFrame.from_image(picture)  # type: ignore[no-untyped-call]
            frame.pts = tick
            container.mux(video.encode(frame))
            container.mux(audio.encode(_audio(call, tick)))
        container.mux([*video.encode(), *audio.encode()])


def _system_font() -> Font:
    for name in SYSTEM_FONTS:
        with suppress(OSError):
            return ImageFont.truetype(name, FONT_SIZE)
    return ImageFont.load_default(FONT_SIZE)


def _audio(call: RecordedCall, tick: int) -> av.AudioFrame:
    user, model = (voice.samples(tick / FPS, (tick + 1) / FPS) for voice in (call.user, call.model))
    mix = user.astype(np.int32) + model
    frame = av.AudioFrame.from_ndarray(mix.clip(-32768, 32767).astype("<i2")[None], "s16", "mono")
    frame.sample_rate, frame.pts = AUDIO_RATE, tick * len(mix)
    return frame


def _pictures(call: RecordedCall, font: Font) -> Iterator[Image.Image]:
    frames = call.frames()
    last_captions = (*call.user.captions[-1:], *call.model.captions[-1:])
    duration_s = max([call.duration_s, 1, *(caption.start_s + 1 for caption in last_captions)])
    upcoming, camera = next(frames, None), Image.new("RGB", SIZE, BACKGROUND)
    for tick in range(int(duration_s * FPS) + 1):
        newest = None
        while upcoming and upcoming[0] <= tick / FPS:
            newest, upcoming = upcoming[1], next(frames, None)
        with suppress(MediaError):
            camera = _letterboxed(EncodedPicture(newest)) if newest else camera
        picture = camera.copy()
        draw = ImageDraw.Draw(picture)
        rows = (("You", call.user, "#9cc4ff"), ("Model", call.model, "#f2f4f8"))
        for row, (who, voice, colour) in enumerate(rows):
            top = CAMERA[1] + MARGIN + 2 * row * LINE_HEIGHT
            if text := _caption_at(voice.captions, tick / FPS):
                draw.text((MARGIN, top), who, "#8a93a3", font)
                for number, line in enumerate(_last_lines(text, font)):
                    draw.text((100, top + number * LINE_HEIGHT), line, colour, font)
        yield picture


def _letterboxed(picture: EncodedPicture) -> Image.Image:
    scale = min(CAMERA[0] / picture.size[0], CAMERA[1] / picture.size[1])
    width, height = (max(1, round(side * scale)) for side in picture.size)
    canvas = Image.new("RGB", SIZE, BACKGROUND)
    corner = (CAMERA[0] - width) // 2, (CAMERA[1] - height) // 2
    canvas.paste(Image.fromarray(picture.pixels((width, height))), corner)
    return canvas


def _caption_at(captions: list[Caption], time_s: float) -> str:
    started = bisect_right(captions, time_s, key=lambda caption: caption.start_s)
    text = ""
    while (
        started
        and len(text) < CAPTION_CHARACTERS
        and (text or time_s < captions[started - 1].end_s + LINGER_S)
    ):
        started -= 1
        text = captions[started].text + text
        if not captions[started].continues_turn:
            break
    return text[-CAPTION_CHARACTERS:].strip()


def _last_lines(text: str, font: Font) -> list[str]:
    character_width = max(1.0, font.getlength(" ".join(text.split())) / len(text))
    return textwrap.wrap(text, int(0.9 * (SIZE[0] - 100 - MARGIN) / character_width))[-2:]
