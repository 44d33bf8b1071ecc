"""A backend that joins a browser's call with `?call_id=`."""

import base64

import httpx
import pytest

from tests.support.backends import id_of
from tests.support.clients import client, run_tools
from tests.support.media import level, opened, silence, solid
from tests.support.models import WEATHER, Agent, Answerer
from tests.support.peers import rtc_client
from tests.support.servers import gateway, gateway_for, until, worker


async def secret_of(server, key, **terms):
    async with httpx.AsyncClient(headers={"Authorization": f"Bearer {key}"}) as http:
        return (await http.post(f"{server.http}/v1/realtime/client_secrets", json={"gateway": terms})).json()[
            "value"
        ]


async def test_a_backend_runs_the_tools_of_a_webrtc_call():
    async with (
        gateway_for(Agent(reply_s=1), api_keys=["key"]) as server,
        rtc_client(server, await secret_of(server, "key")) as browser,
    ):
        call_id = browser.transport.location.rpartition("/")[2]
        async with client(server, f"/v1/realtime?call_id={call_id}&token=key") as backend:
            await backend.send("session.update", session={"tools": [WEATHER]})
            await backend.next("session.updated")
            await browser.type("Is it raining in Paris?")
            await run_tools(backend, "sunny")
            await browser.next("output_audio_buffer.stopped")
            await browser.send("session.close")
            await backend.rest()
    assert browser.text() == backend.text() == "It is sunny. So."
    assert browser.audio() and not backend.audio() and backend.events[-1]["type"] == "session.closed"


@pytest.mark.parametrize(("token", "code"), [("other", "call_not_found"), (None, "invalid_api_key")])
async def test_only_the_calls_own_key_joins_it(token, code):
    async with (
        gateway_for(Agent(), api_keys=["key", "other"]) as server,
        client(server, "/v1/realtime?token=key") as call,
    ):
        token, call_id = token or await secret_of(server, "key"), call.events[0]["session"]["id"]
        async with client(server, f"/v1/realtime?call_id={call_id}&token={token}", first=None) as intruder:
            assert len(await intruder.rest()) == 1
    assert intruder.errors() == [code]


def joined(server, call, query=""):
    return client(server, f"/v1/realtime?call_id={call.events[0]['session']['id']}{query}")


async def test_a_commit_from_the_side_channel_covers_all_the_audio():
    async with (
        gateway_for(model := Answerer()) as server,
        client(server) as call,
        joined(server, call) as backend,
    ):
        await call.configure(turn_detection=None)
        await call.append(level(5, 1.8))
        await (await call.socket.ping())  # The gateway has read all that came before it.
        await until(lambda: model.units)
        await backend.send("input_audio_buffer.commit")
        heard = await backend.next("conversation.item.input_audio_transcription.completed")
    assert heard["usage"]["seconds"] == 1.8


class Lecturer(Answerer):
    def respond(self, prompt):
        for _ in range(100):
            yield {"audio": silence(2, 24_000), "text": "On and on. "}


async def test_a_paced_reply_has_one_ending_for_every_observer():
    async with gateway_for(Lecturer()) as server, client(server) as call, joined(server, call) as backend:
        await call.configure(gateway={"max_ahead_ms": 400})
        await call.send("response.create")
        await written(server)
        await call.send("response.cancel")
        endings = [(await each.next("response.done"))["response"] for each in (call, backend)]
    assert endings[0] == endings[1] and endings[0]["status"] == "cancelled"


async def written(server):
    (call,) = server.registry.calls.values()
    await until(lambda: any(len(item.turn.text) == 1100 for item in call._session.conversation.items))


async def test_all_held_speech_arrives_when_pacing_is_turned_off():
    async with gateway_for(Lecturer()) as server, client(server) as call:
        await call.configure(24_000, gateway={"max_ahead_ms": 400})
        await call.send("response.create")
        await written(server)
        await call.send("session.update", session={"gateway": {"max_ahead_ms": None}})
        assert (await call.next("response.done"))["response"]["status"] == "completed"
    assert len(call.audio()) == 200 * 48_000 and not call.errors()


async def test_a_locked_caller_neither_sees_nor_changes_what_its_backend_wrote():
    rule = {"id": "rule", "role": "system", "content": [{"type": "input_text", "text": "No refunds."}]}
    async with (
        gateway_for(model := Answerer(), api_keys=["key"]) as server,
        client(server, f"/v1/realtime?token={await secret_of(server, 'key', locked=True)}") as call,
        joined(server, call, "&token=key") as backend,
    ):
        await backend.send("conversation.item.create", item=rule)
        await backend.send("conversation.item.retrieve", item_id="rule")
        await backend.next("conversation.item.retrieved")
        for action in ("retrieve", "delete"):
            await call.send(f"conversation.item.{action}", item_id="rule")
        await call.send("response.create", response={"input": []})
        await call.next("response.done")
    assert call.errors() == ["item_retrieve_invalid_item_id", "item_delete_invalid_item_id"]
    assert "refunds" not in str(call.events) and model.prompts[0].history[0].text == "No refunds."


async def test_a_call_is_told_that_it_cannot_move_to_another_model():
    async with (
        worker(Answerer()) as served,
        gateway(f"{served.url}/a?model=small", f"{served.url}/b?model=large") as server,
        client(server) as call,
    ):
        session = (await call.configure(model="large", instructions="Hi"))["session"]
        await call.finish()
    assert (session["model"], session["instructions"]) == ("answerer", "Hi")
    assert [event["error"]["param"] for event in call.all("error")] == ["model"]


@pytest.mark.parametrize(("callers", "widths"), [("none", []), ("timings", [None]), ("thumbnails", [250])])
async def test_each_socket_gets_the_unit_reports_that_it_has_asked_for(echo, callers, widths):
    def shown(socket):
        reports = socket.all("gateway.unit")
        return [each.get("base") and opened(base64.b64decode(each["base"])).width for each in reports]

    async with client(echo) as call, client(echo, f"/v1/realtime?call_id={id_of(call)}") as backend:
        await call.configure(gateway={"unit_reports": callers})
        await backend.send("session.update", session={"gateway": {"unit_reports": "pictures"}})
        await call.next("session.updated")
        await call.frame(solid("red", (400, 300)))
        await call.append(level(5))
        await call.finish()
        await backend.rest()
    assert (shown(call), shown(backend)) == (widths, [400])
