"""The `realtime` link, with a second gateway as its server."""

import numpy as np
import pytest

from tests.support.clients import client, run_tools, spoken_turn
from tests.support.media import near, opened, rms, samples
from tests.support.models import WEATHER, Agent, Answerer
from tests.support.servers import gateway, gateway_for, until


class NewAgent(Agent):
    def open(self, call):
        """The whole turn comes at once, so it may be in the history before it has been heard."""
        self.has_heard = False


@pytest.mark.parametrize("generation", ["openai", "openai-beta"])
async def test_pictures_a_tool_and_a_truncation_reach_the_server(generation):
    model = NewAgent(reply_s=2)
    async with (
        gateway_for(model, default_dialect=generation, api_keys=["key"]) as far,
        gateway(f"realtime+ws://:key@{far.address}") as near_by,
        client(near_by) as call,
    ):
        await call.configure(turn_detection=None, instructions="Be kind.", tools=[WEATHER])
        await spoken_turn(call)
        (asked,), answer = await run_tools(call, "sunny")
        (item,) = answer["response"]["output"]
        await call.send("conversation.item.truncate", item_id=item["id"], content_index=0, audio_end_ms=1000)
        await call.type("Say goodbye.")
        await call.next("response.done")
    assert not call.errors() and asked["arguments"] == '{"city": "Paris"}'
    assert call.text() == "It is sunny. So. So. So.Goodbye." and rms(call.audio()) > 4000
    first, *_, last = model.prompts
    (picture,) = (image for turn in first.history for image in turn.images)
    assert near(opened(picture).getpixel((5, 5)), (0, 0, 0)) and first.persona.instructions == "Be kind."
    assert abs(np.median(samples(b"".join(unit.pcm for unit in model.units))) - 1000) < 10
    assert [turn.text for turn in last.history if turn.text] == [
        "Is it raining in Paris?",
        "sunny",
        "It is sunny. So.",
        "Say goodbye.",
    ]


async def test_a_hosted_model_takes_the_overflow_and_no_other_call():
    own, hosted = Answerer(), Answerer()
    async with (
        gateway_for(own, slots=1) as small,
        gateway_for(hosted) as large,
        gateway(f"realtime+ws://{large.address}?overflow=1&slots=4", small.worker.url) as server,
    ):
        await until(lambda: server.registry.pool.groups[""].slots == 5)
        async with client(server) as first, client(server) as second:
            for call, text in ((first, "one"), (second, "two")):
                await call.type(text)
                await call.next("response.done")
    assert [[prompt.history[-1].text for prompt in model.prompts] for model in (own, hosted)] == [
        ["one"],
        ["two"],
    ]
