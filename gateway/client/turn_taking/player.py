"""Plays a server's speech as a client would, and keeps what would have been heard, on the clip's clock."""

from pathlib import Path

import pybase64

from duplex_codecs import pcm
from gateway.client.dialects import Message
from gateway.recording.voice import Voice, write_wav


class Player:
    def __init__(self, reply_format: pcm.AudioFormat, started_at: float) -> None:
        self._format, self._started_at = reply_format, started_at
        self._voice = Voice()

    def received(self, message: Message, now: float) -> None:
        time_s, kind = now - self._started_at, message.get("kind") or message["type"]
        if kind in ("response.output_audio.delta", "response.audio.delta", "audio"):
            data = pybase64.b64decode(message.get("delta") or message.get("audio") or "")
            self._voice.wait_until(time_s)
            self._voice.play(
                pcm.decode(data, self._format.encoding), message.get("sample_rate_hz") or self._format.rate
            )
        elif kind in ("input_audio_buffer.speech_started", "output_audio_buffer.cleared") or (
            kind == "response.done" and message["response"]["status"] == "cancelled"
        ):
            self._voice.cut(time_s)

    def save(self, path: Path, duration_s: float) -> None:
        write_wav(path, [self._voice], duration_s)

    def close(self) -> None:
        self._voice.close()
