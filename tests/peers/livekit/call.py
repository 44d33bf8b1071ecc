import asyncio
import io
import time

import livekit_session as example
from livekit import rtc
from livekit.agents.utils import http_context
from livekit.agents.voice import io as media
from PIL import Image
from user import DIALECT, HOST, KEY, RATE, User

user = User()


class Microphone(media.AudioInput):
    def __init__(self):
        super().__init__(label="microphone")
        self.chunks, self.finished = user.microphone(), asyncio.Event()

    async def __anext__(self):
        if (step := await anext(self.chunks, None)) is None:
            self.finished.set()
            raise StopAsyncIteration
        return rtc.AudioFrame(step[1], RATE, 1, len(step[1]) // 2)


class Camera(media.VideoInput):
    picture = Image.open(io.BytesIO(user.picture)).convert("RGBA")

    async def __anext__(self):
        await asyncio.sleep(0.2)
        return rtc.VideoFrame(*self.picture.size, rtc.VideoBufferType.RGBA, self.picture.tobytes())


class Loudspeaker(media.AudioOutput):
    """Plays in real time, as a room's output does."""

    def __init__(self):
        super().__init__(label="loudspeaker", capabilities=media.AudioOutputCapabilities(pause=False))
        self.started_at, self.length_s, self.timer = None, 0.0, None

    async def capture_frame(self, frame):
        await super().capture_frame(frame)
        if self.started_at is None:
            self.started_at = time.time()
            self.on_playback_started(created_at=self.started_at)
        self.length_s += frame.duration
        user.heard_s += frame.duration

    def flush(self):
        super().flush()
        if self.started_at is not None:
            left_s = self.started_at + self.length_s - time.time()
            self.timer = asyncio.get_running_loop().call_later(left_s, self.finish, False)

    def clear_buffer(self):
        if self.timer:
            self.timer.cancel()
        self.finish(True)

    def finish(self, interrupted):
        if self.started_at is not None:
            played_s = min(self.length_s, time.time() - self.started_at)
            self.started_at, self.length_s = None, 0.0
            user.interruptions += interrupted
            self.on_playback_finished(playback_position=played_s, interrupted=interrupted)


class Captions(media.TextOutput):
    async def capture_text(self, text):
        user.text += text

    def flush(self):
        pass


async def main():
    async with http_context.open():
        session = getattr(example, f"over_{DIALECT}")(HOST, KEY)
        session.on("error", lambda event: user.errors.append(str(event.error)))
        session.input.audio, session.input.video = (microphone := Microphone()), Camera(label="camera")
        session.output.audio = Loudspeaker()
        session.output.transcription = Captions(label="captions", next_in_chain=None)
        await session.start(example.agent)
        await microphone.finished.wait()
        await session.aclose()
    user.report()


asyncio.run(main())
