"""The manual's table of what works with which model, cell by cell, through each server's own code."""

import asyncio
import json
import re
from contextlib import asynccontextmanager

import pytest

from duplex import Tool, Turn
from duplex import effects as fx
from duplex import events as ev
from duplex.abilities import abilities, companion_share
from gateway.models.cascade.model import Cascade
from tests.support import stand_ins
from tests.support.accompanied import SPEECH_ONLY, Accompanied
from tests.support.clients import client, microphone
from tests.support.companion import companion, think
from tests.support.media import DATA, shape, speech
from tests.support.model_servers import EVERY_KIND, Moshi, SglangOmni, VllmOmni
from tests.support.models import WEATHER
from tests.support.servers import ROOT, gateway, until, worker

COLUMNS = ("captions", "memory", "summary", "notes", "greeting", "set_sentences", "tools", "camera")
SHORT = {"reply": 0.4}


class CascadeOnServers:
    def __init__(self, served):
        self.urls, self.openings = served.urls, served.chat.openings

    @asynccontextmanager
    async def running(self):
        async with worker(await asyncio.to_thread(Cascade, **self.urls)) as served:
            self.url = served.url
            yield self


ROWS = {
    "MiniCPM-o on vLLM-Omni": lambda _: VllmOmni(**SHORT),
    "MiniCPM-o on SGLang-Omni": lambda _: SglangOmni(**SHORT),
    "MiniCPM-o on its demo's backend": lambda _: stand_ins.MiniCpm(),
    "Moshi": lambda _: Moshi(**SHORT),
    "PersonaPlex on its own server": lambda _: Moshi(personaplex=True, **SHORT),
    "PersonaPlex on vLLM-Omni": lambda _: EVERY_KIND["personaplex"](**SHORT),
    "Nemotron VoiceChat on vLLM-Omni": lambda _: EVERY_KIND["nemotron"](**SHORT),
    "Nemotron VoiceChat on SGLang-Omni": lambda _: SglangOmni(nemotron=True, **SHORT),
    "Qwen3-Omni on vLLM-Omni": lambda _: EVERY_KIND["qwen"](**SHORT),
    "JoyAI-VL on vLLM-Omni": lambda _: EVERY_KIND["joyai"](**SHORT),
    "AURA on vLLM-Omni": lambda _: EVERY_KIND["aura"](**SHORT),
    "An omni model on chat completions": lambda _: stand_ins.ScriptedChat(think),
    "A Realtime server": lambda _: EVERY_KIND["speech-to-speech"](**SHORT),
    "The cascade": CascadeOnServers,
}


def manual():
    rows = re.findall(
        r"^\| (.+?) \|((?: (?:model|companion|LLM|no) \|){8})$",
        (ROOT / "docs/companion.md").read_text(),
        re.M,
    )
    return {name: dict(zip(COLUMNS, cells.replace("|", " ").split(), strict=True)) for name, cells in rows}


def test_the_manual_has_no_other_rows():
    assert list(manual()) == list(ROWS)


@pytest.mark.parametrize("row", ROWS)
async def test_each_cell(row):
    cells = manual()[row]
    async with (
        companion() as helper,
        ROWS[row](helper).running() as peer,
        gateway(peer.url, companion=helper.url, reference_audio=DATA / "q_see.wav") as server,
        client(server) as call,
    ):
        session = (await call.configure())["session"]["capabilities"]
        (running,) = server.registry.calls.values()
        model = running.session.state.call.capabilities
        without_llm = abilities(model, companion_share(model, SPEECH_ONLY, can_detect=True))
        found = {name: session["has"].get(name, "no") for name in COLUMNS}
        assert cells == {
            name: "LLM" if by == "companion" and not without_llm[name].by else by
            for name, by in found.items()
        }
        async with microphone(call) as say:
            await try_each_cell(call, say, cells, peer, running)
    for offer, lacking in ((SPEECH_ONLY, ("no", "LLM")), (frozenset(), ("no", "LLM", "companion"))):
        for name in (name for name, cell in cells.items() if cell in lacking):
            assert is_told_of_lack(Accompanied(model, offer), name), name


async def try_each_cell(call, say, cells, peer, running):
    async def eventually(condition):
        async with asyncio.timeout(40):
            while not await condition():
                await call.send("session.heartbeat")
                await call.next("session.heartbeat_ack")
                await asyncio.sleep(0.1)

    async def was_sent(words):
        async def is_sent():
            return words in json.dumps(call.events)

        await eventually(is_sent)

    async def was_given(words):
        async def is_given():
            return words in json.dumps(await peer.sessions() if hasattr(peer, "sessions") else peer.openings)

        await eventually(is_given)

    is_duplex = running.session.state.call.capabilities.duplex
    await call.configure(tools=[WEATHER] * is_duplex)  # The turn-based peers would call it to greet.
    await call.send("response.create")
    greeting = (await call.next("response.done"))["response"]
    assert greeting["status"] == "completed" and call.text()
    await call.send("response.create", response={"gateway": {"say": "Please hold."}})
    await was_sent("Please hold.")
    await call.configure(tools=[WEATHER])
    await call.frame(shape("red"))
    say(speech("france"))
    await was_sent("response.function_call_arguments.done")
    await was_sent("input_audio_transcription.completed")
    made = call.all("response.function_call_arguments.done")[0]
    (heard, *_) = call.all("conversation.item.input_audio_transcription.completed")
    note = {
        "type": "message",
        "role": "system",
        "content": [{"type": "input_text", "text": "Order 77 has shipped."}],
    }
    for item in ({"type": "function_call_output", "call_id": made["call_id"], "output": "dry"}, note):
        await call.send("conversation.item.create", item=item)
    await call.configure(tools=[])
    # The turn's audio is gone, and the model is not being reopened, in which case it has no worker to lose.
    dispatcher = running.session.state.dispatcher
    await until(lambda: dispatcher.connected and not dispatcher.backlog.turn_start)
    running._from_worker(ev.WorkerLost("it was killed"))
    await call.next("gateway.worker_back")
    if not is_duplex and cells["greeting"] == "model":  # It reads the conversation when it is prompted.
        await call.type("Typed?")
    if cells["notes"] != "no":
        await was_given("Order 77 has shipped.")
    if cells["memory"] != "no":
        await was_given(heard["transcript"])
    warned = {event.get("param") for event in call.all("gateway.warning")}
    assert warned & set(COLUMNS) == {name for name in ("notes", "camera") if cells[name] == "no"}
    assert not call.errors()


def is_told_of_lack(call, name):
    """Asks for it in the way that a client would. Nothing asks for a summary, so the session has to say."""
    (opened,) = call.all(fx.Opened)
    asking = {
        "captions": ev.Configure({"language": "en"}),
        "notes": ev.AddItem(Turn("", "system", "A note.")),
        "greeting": ev.Respond(),
        "set_sentences": ev.Respond(say="Hello."),
        "tools": ev.Configure({"tools": (Tool("weather"),)}),
        "camera": ev.Frame("picture"),
    }
    remedy = abilities(opened.capabilities, opened.companion)[name].remedy
    if name in asking:
        call(asking[name])
        call.wait(10)
        return remedy and any(
            remedy in each.message for each in call.all(fx.Notice | fx.Unsupported | fx.Problem)
        )
    return remedy
