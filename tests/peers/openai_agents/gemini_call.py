"""Google's own client. It shares the OpenAI Agents SDK's environment."""

import asyncio

from google.genai import types
from google_genai_session import connect
from user import HOST, KEY, RATE, User


async def listen(session, user):
    while True:
        async for message in session.receive():
            user.heard_s += len(message.data or b"") / 2 / RATE
            if (content := message.server_content) and content.output_transcription:
                user.text += content.output_transcription.text
            user.interruptions += bool(content and content.interrupted)
            for call in message.tool_call.function_calls if message.tool_call else ():
                result = {"weather": f"sunny in {call.args['city']}"}
                await session.send_tool_response(
                    function_responses=types.FunctionResponse(id=call.id, name=call.name, response=result)
                )


async def main():
    user = User()
    async with connect(HOST, KEY) as session:
        listening = asyncio.create_task(listen(session, user))
        async for number, chunk in user.microphone():
            if number % 10 == 0:
                await session.send_realtime_input(video=types.Blob(data=user.picture, mime_type="image/jpeg"))
            await session.send_realtime_input(
                audio=types.Blob(data=chunk, mime_type=f"audio/pcm;rate={RATE}")
            )
            if listening.done():
                listening.result()
        listening.cancel()
    user.report()


asyncio.run(main())
