"""Google's Agent Development Kit. It starts from a history, which it wants answered."""

import asyncio
import os

from google.adk.agents import LiveRequestQueue, RunConfig
from google.adk.events import Event
from google.adk.runners import InMemoryRunner
from google.genai import types
from google_adk_agent import agent
from user import HOST, KEY, RATE, User


async def listen(events, user):
    async for event in events:
        for part in event.content.parts if event.content else ():
            user.heard_s += len(part.inline_data.data) / 2 / RATE if part.inline_data else 0
        if event.output_transcription and event.partial:
            user.text += event.output_transcription.text
        user.interruptions += bool(event.interrupted)


async def main():
    user, queue = User(), LiveRequestQueue()
    runner = InMemoryRunner(agent(HOST, KEY, os.environ["MODEL"]))
    session = await runner.session_service.create_session(app_name=runner.app_name, user_id="user")
    await runner.session_service.append_event(session, Event(author="user", content=types.UserContent("Hi.")))
    config = RunConfig(response_modalities=[types.Modality.AUDIO])
    events = runner.run_live(
        user_id="user", session_id=session.id, live_request_queue=queue, run_config=config
    )
    listening = asyncio.create_task(listen(events, user))
    async for number, chunk in user.microphone():
        if number % 10 == 0:
            queue.send_realtime(types.Blob(data=user.picture, mime_type="image/jpeg"))
        queue.send_realtime(types.Blob(data=chunk, mime_type=f"audio/pcm;rate={RATE}"))
        if listening.done():
            listening.result()
    user.report()
    queue.close()
    await listening


asyncio.run(main())
