import asyncio
import base64

from openai_agents_session import connect
from user import HOST, KEY, RATE, User


async def listen(session, user):
    async for event in session:
        if event.type == "audio":
            user.heard_s += len(event.audio.data) / 2 / RATE
        elif event.type == "audio_interrupted":
            user.interruptions += 1
        elif event.type == "error":
            user.errors.append(str(event.error))
        elif event.type == "raw_model_event" and event.data.type == "transcript_delta":
            user.text += event.data.delta


async def main():
    user = User()
    async with await connect(HOST, KEY) as session:
        listening = asyncio.create_task(listen(session, user))
        url = f"data:image/jpeg;base64,{base64.b64encode(user.picture).decode()}"
        picture = {"type": "input_image", "image_url": url}
        await session.send_message({"type": "message", "role": "user", "content": [picture]})
        async for _, chunk in user.microphone():
            await session.send_audio(chunk)
        listening.cancel()
    user.report()


asyncio.run(main())
