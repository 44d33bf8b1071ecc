"""Tools through the companion, with real Whisper, Piper and llama.cpp. `GGUF=file` saves the conversion."""

import asyncio
import os
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from bench.companion import CAPTION, Listener
from bench.utterances import VOICES, say
from duplex import Persona, Prompt, ToolCall, Turn
from gateway.models.companion import tool_use
from gateway.models.companion.model import Companion
from tests.support.clients import client
from tests.support.llama_cpp import llama_cpp, ollama_with
from tests.support.media import silence
from tests.support.servers import gateway_for, worker

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
TOOLS = [
    {
        "type": "function",
        "name": name,
        "description": description,
        "parameters": {
            "type": "object",
            "properties": {argument: {"type": "string"}},
            "required": [argument],
        },
    }
    for name, argument, description in [
        ("get_weather", "city", "Gets the weather in a city."),
        ("set_timer", "duration", "Starts a timer."),
        ("turn_on_light", "room", "Turns on the light in a room."),
        ("find_part", "part", "Looks up whether a spare part is in stock."),
    ]
]
RESULTS = {"get_weather": "sunny", "set_timer": "started", "turn_on_light": "on", "find_part": "3 in stock"}
# The prompts were tuned on other sentences.
TURNS = {
    "get_weather": "What is the weather like in Madrid?|Is it raining in London?|"
    "How cold is it in Oslo today?|"
    "Do I need an umbrella in Dublin?|Tell me the forecast for Rome.",
    "set_timer": "Set a timer for ten minutes.|Start a timer for one hour.|"
    "Give me a five minute timer.|"
    "Count down thirty seconds for me.|I need a timer for twenty minutes.",
    "turn_on_light": "Turn on the kitchen light.|Switch the bedroom light on.|Can you light up the garage?|"
    "Lights on in the office, please.|It is too dark in the hall.",
    "find_part": "Do you have a brake cable in stock?|Look up the water pump.|Is the drive belt available?|"
    "Check whether we have any oil filters.|I need a new door hinge, do you have one?",
    None: "Hello, how are you?|Thank you very much.|Tell me a joke.|What is the capital of Peru?|"
    "I had a long day at work.|Who wrote Hamlet?|That sounds good to me.|What is your favourite colour?|"
    "My sister is visiting next week.|Can you hear me?|I like rainy days.|Why is the sky blue?|"
    "Goodbye for now.|What is seven times eight?|I bought a lamp yesterday.|Time flies, does it not?|"
    "Tell me about whales.|I am learning to cook.|You have a nice voice.|What should I name my cat?",
}
SINCE = {
    False: "Never mind.|Cancel that.|No wait, I meant Berlin.|"
    "Actually, I do not need it.|Sorry, make that Lisbon.",
    True: "Take your time.|I am going there tomorrow.|Are you still there?|"
    "I hope it is warm.|Thanks for checking.",
}


class TimedCompanion(Companion):
    """It notes when each piece of its work begins and ends, so that the rest is the gateway's."""

    def cue(self, cue):
        return self._timed("transcription", super().cue(cue))

    def respond(self, prompt):
        return self._timed(prompt.task, super().respond(prompt))

    def _timed(self, name, envelopes):
        started = time.monotonic()
        for envelope in envelopes:
            if name == "transcription" or envelope.get("payload", {}).get("audio"):
                self.spans.setdefault(name, (started, time.monotonic()))
            yield envelope
        self.spans.setdefault(name, (started, time.monotonic()))


async def _turn(server, model, text, voice):
    """Returns the tool that was called, and the time of each stage."""
    model.spans.clear()
    async with client(server) as call:
        await call.configure(tools=TOOLS)
        await asyncio.sleep(0.2)
        await call.append(say(text, voice) + silence(0.4))
        await asyncio.sleep(0.1)
        ended = time.monotonic()  # The next audio completes the silence that ends the turn.
        await call.append(silence(0.4))
        await call.next(CAPTION)
        while "choose_tools" not in model.spans:
            await call.send("session.heartbeat")
            await call.next("session.heartbeat_ack", "response.done")
            await asyncio.sleep(0.005)
        if not call.all("response.done"):
            try:
                await call.next("response.done", timeout_s=0.3)
            except TimeoutError:
                return None, {}
        made = call.all("response.function_call_arguments.done")
        for each in made:
            result = {
                "type": "function_call_output",
                "call_id": each["call_id"],
                "output": RESULTS.get(each["name"], ""),
            }
            await call.send("conversation.item.create", item=result)
        await call.send("response.create")
        first = await call.next("response.output_audio.delta", "response.done", timeout_s=120)
        total = time.monotonic() - ended
    if first["type"] == "response.done":
        return made[0]["name"], {}
    stages = {name: end - start for name, (start, end) in model.spans.items()}
    return made[0]["name"], {"total": total, **stages, "gateway": total - sum(stages.values())}


def _is_still_wanted(chat, since):
    call = ToolCall("a", "get_weather", '{"city": "Madrid"}')
    history = (
        Turn("", "user", "What is the weather in Madrid?"),
        Turn("", "assistant", tool_call=call),
        Turn("", "user", since),
    )
    return not any(
        "warning" in each for each in tool_use.still_wanted(chat, Prompt(history, Persona(), note="a"))
    )


async def tools():
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()), "ollama")
        file = os.environ.get("GGUF") or stack.enter_context(ollama_with(MODEL, folder))[1]
        template = ["--jinja", "--chat-template-file", Path(__file__).with_name("smollm2_tools.jinja")]
        model = TimedCompanion(llm_url=stack.enter_context(llama_cpp(file, *template, context=4096)))
        model.spans = {}
        async with (
            worker(model) as served,
            gateway_for(Listener(), companion=served.url, worker_timeout_s=120) as server,
        ):
            called, stages = defaultdict(list), defaultdict(list)
            for needed, texts in TURNS.items():
                for number, text in enumerate(texts.split("|")):
                    name, times = await _turn(server, model, text, VOICES[number % 2])
                    called[bool(needed)].append(name == needed if needed else bool(name))
                    for stage, seconds in times.items() if needed else ():
                        stages[stage].append(seconds)
        print(f"needed calls made: {sum(called[True])} of 20; needless calls: {sum(called[False])} of 20")
        for stage, seconds in stages.items():
            print(f"{stage}: median {1000 * np.median(seconds):.0f} ms, at most {1000 * max(seconds):.0f} ms")
        chat = model._language_model.new_chat()
        for is_wanted, texts in SINCE.items():
            spoken = sum(_is_still_wanted(chat, text) for text in texts.split("|"))
            print(
                f"results spoken when the request {'stands' if is_wanted else 'was withdrawn'}: {spoken} of 5"
            )
