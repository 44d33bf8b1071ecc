"""Gives the model a tool, runs it when the model calls it, and prints the answer.

python examples/own_tool.py [ws://127.0.0.1:8000]
"""

import json
import sys

from websockets.sync.client import connect

TOOL = {
    "type": "function",
    "name": "get_weather",
    "description": "The weather in a city right now.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}


def get_weather(city):
    return f"sunny in {city}"


with connect(f"{sys.argv[1] if sys.argv[1:] else 'ws://127.0.0.1:8000'}/v1/realtime") as socket:

    def send(kind, **fields):
        socket.send(json.dumps({"type": kind, **fields}))

    send("session.update", session={"type": "realtime", "tools": [TOOL]})
    question = {"type": "input_text", "text": "What is the weather in Paris?"}
    send("conversation.item.create", item={"type": "message", "role": "user", "content": [question]})
    send("response.create")
    for event in map(json.loads, socket):
        if event["type"] == "response.output_audio_transcript.done":
            print(event["transcript"])
        elif event["type"] in ("error", "gateway.warning"):
            print(event.get("error", event)["message"], file=sys.stderr)
        elif event["type"] == "response.done":
            calls = [item for item in event["response"]["output"] if item["type"] == "function_call"]
            for call in calls:
                output = get_weather(**json.loads(call["arguments"]))
                result = {"type": "function_call_output", "call_id": call["call_id"], "output": output}
                send("conversation.item.create", item=result)
            if not calls:
                break
            send("response.create")  # The model now says what it has learnt.
