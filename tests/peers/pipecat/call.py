import asyncio
import io

import pipecat_service as example
from loguru import logger
from PIL import Image
from pipecat.frames import frames
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineParams, PipelineWorker
from pipecat.processors.aggregators.llm_response_universal import LLMContextAggregatorPair
from pipecat.processors.frame_processor import FrameProcessor
from pipecat.workers.runner import WorkerRunner
from user import DIALECT, HOST, KEY, RATE, User

user = User()
logger.add(lambda message: user.errors.append(str(message)), level="ERROR")


class Ears(FrameProcessor):
    async def process_frame(self, frame, direction):
        await super().process_frame(frame, direction)
        if isinstance(frame, frames.TTSAudioRawFrame):
            user.heard_s += len(frame.audio) / 2 / frame.sample_rate
        elif isinstance(frame, frames.TTSTextFrame):
            user.text += frame.text
        elif isinstance(frame, frames.InterruptionFrame) and "sunny" in user.text:
            user.interruptions += 1
        await self.push_frame(frame, direction)


async def main():
    service = getattr(example, f"over_{DIALECT}")(HOST, KEY)
    before, after = LLMContextAggregatorPair(example.context)
    worker = PipelineWorker(
        Pipeline([before, service, Ears(), after]), params=PipelineParams(audio_in_sample_rate=RATE)
    )
    picture = Image.open(io.BytesIO(user.picture))

    async def speak():
        await worker.queue_frame(frames.LLMRunFrame())
        async for number, chunk in user.microphone():
            await worker.queue_frame(frames.InputAudioRawFrame(chunk, RATE, 1))
            if number % 10 == 0:
                await worker.queue_frame(frames.InputImageRawFrame(picture.tobytes(), picture.size, "RGB"))
        await worker.cancel()

    runner = WorkerRunner(handle_sigint=False)
    await runner.add_workers(worker)
    await asyncio.gather(runner.run(), speak())
    user.report()


asyncio.run(main())
