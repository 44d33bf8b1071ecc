"""Asks about the camera through the official OpenAI SDK, and writes the spoken answer to reply.wav.

pip install openai
python examples/openai_sdk.py examples/shape.jpg [http://127.0.0.1:8000]
"""

import base64
import os
import sys
import wave
from pathlib import Path

from openai import OpenAI

if len(sys.argv) < 2:
    sys.exit(__doc__)
picture, url = Path(sys.argv[1]), sys.argv[2] if len(sys.argv) > 2 else "http://127.0.0.1:8000"
client = OpenAI(base_url=f"{url}/v1", api_key=os.environ.get("DUPLEX_API_KEY", "none"))

with client.realtime.connect(model="default") as call, wave.open("reply.wav", "wb") as reply:
    reply.setparams((1, 2, 24_000, 0, "NONE", ""))
    # A live camera sends this event several times a second, beside input_audio_buffer.append.
    call.send({"type": "input_video_frame.append", "image": base64.b64encode(picture.read_bytes()).decode()})
    question = {"type": "input_text", "text": "What colour is the shape?"}
    call.conversation.item.create(item={"type": "message", "role": "user", "content": [question]})
    call.response.create()
    for event in call:
        if event.type == "response.output_audio.delta":
            reply.writeframes(base64.b64decode(event.delta))
        elif event.type == "response.output_audio_transcript.done":
            print(event.transcript)
        elif event.type == "error":
            sys.exit(event.error.message)
        elif event.type == "response.done":
            break
