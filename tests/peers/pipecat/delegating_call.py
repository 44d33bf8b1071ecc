"""Pipecat's Live service with client delegation. Its backend is a chat server that the test names."""

import asyncio
import os

from loguru import logger
from pipecat.frames import frames
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineParams, PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import LLMContextAggregatorPair
from pipecat.processors.frame_processor import FrameProcessor
from pipecat.services.openai.live.llm import ClientDelegation, OpenAILiveLLMService
from pipecat.services.openai.llm import OpenAILLMService
from pipecat.workers.llm.backend_llm_worker import BackendLLMWorker
from pipecat.workers.runner import WorkerRunner
from user import HOST, KEY, RATE, User

user = User()
logger.add(lambda message: user.errors.append(str(message)), level="ERROR")


class Ears(FrameProcessor):
    async def process_frame(self, frame, direction):
        await super().process_frame(frame, direction)
        if isinstance(frame, frames.TTSTextFrame):
            user.text += frame.text
        await self.push_frame(frame, direction)


async def main():
    backend = BackendLLMWorker(llm=OpenAILLMService(base_url=os.environ["BACKEND_URL"], api_key="unused"))
    url = f"ws://{HOST}/v1/live/sessions"
    service = OpenAILiveLLMService(base_url=url, api_key=KEY, delegation=ClientDelegation(backend))
    before, after = LLMContextAggregatorPair(LLMContext())
    worker = PipelineWorker(
        Pipeline([before, service, Ears(), after]), params=PipelineParams(audio_in_sample_rate=RATE)
    )
    runner = WorkerRunner(handle_sigint=False)

    async def speak():
        await worker.queue_frame(frames.LLMRunFrame())
        async for _, chunk in user.microphone():
            await worker.queue_frame(frames.InputAudioRawFrame(chunk, RATE, 1))
        await runner.cancel()

    await runner.add_workers(worker)
    await asyncio.gather(runner.run(), speak())
    user.report()


asyncio.run(main())
