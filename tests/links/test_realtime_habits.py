"""The `realtime` link against what servers really say and do."""

from contextlib import asynccontextmanager

import pytest

from duplex import events as ev
from tests.support.clients import client, spoken_turn
from tests.support.media import rms
from tests.support.realtime_servers import LlamaCpp, LocalAI, Realtime, Speaches
from tests.support.servers import gateway, until

USAGE = {
    "input_tokens": 100,
    "output_tokens": 50,
    "input_token_details": {"audio_tokens": 70, "cached_tokens": 20},
    "output_token_details": {"audio_tokens": 40},
}


@asynccontextmanager
async def calling(peer):
    async with peer.running(), gateway(peer.url) as server, client(server) as call:
        call.capabilities = (await call.configure(turn_detection=None))["session"]["capabilities"]
        (call.running,) = server.registry.calls.values()
        yield call


@pytest.mark.parametrize("kind", [Realtime, Speaches, LocalAI, LlamaCpp])
async def test_each_turn_is_answered_once_and_without_waiting_for_a_timeout(kind, monkeypatch):
    monkeypatch.setattr("gateway.links.realtime.link.CONFIRM_S", 1000)
    async with calling(peer := kind()) as call:
        for _ in range(3):
            await spoken_turn(call)
            assert (await call.next("response.done"))["response"]["status"] == "completed"
        await call.finish()
    assert peer.responses == len(peer.units) == 3 and call.text() == "Hi. " * 3 and not call.errors()
    assert rms(call.audio()) > 4000 and ("captions" in call.capabilities["has"]) == (kind is not LlamaCpp)
    assert kind is not LlamaCpp or (len(peer.units[0]) == 32_000 and "model_warning" not in call.warnings())


async def test_a_server_that_takes_no_history_gets_it_in_its_instructions():
    async with calling(peer := LlamaCpp()) as call:
        await call.type("My name is Ada.")
        await call.next("response.done")
        call.running._from_worker(ev.WorkerLost("it was killed"))
        await call.next("gateway.worker_back")
        await call.type("Who am I?")
        await call.next("response.done")
    assert 'user: "My name is Ada."' in peer.got("session.update")[-1]["session"]["instructions"]
    assert [each["item"]["content"][0]["text"] for each in peer.got("conversation.item.create")] == [
        "Who am I?"
    ]


async def test_a_reply_outside_the_conversation_leaves_the_servers_own_as_it_is():
    async with calling(peer := Realtime()) as call:
        await spoken_turn(call)
        await call.next("response.done")
        before = len(peer.events)
        await call.send(
            "response.create", response={"conversation": "none", "input": [], "instructions": "Say wait."}
        )
        await call.next("response.done")
    (asked,) = peer.events[before:]
    assert (asked["response"]["conversation"], asked["response"]["instructions"]) == ("none", "Say wait.")


async def test_each_item_of_a_reply_is_cut_where_it_was_played():
    async with calling(peer := Realtime(reply_s=(2, 7, 1))) as call:
        await spoken_turn(call)
        (item,) = (await call.next("response.done"))["response"]["output"]
        await call.send("conversation.item.truncate", item_id=item["id"], content_index=0, audio_end_ms=5000)
        await call.type("Go on.")
        await call.next("response.done")
    cuts = [(each["item_id"], each["audio_end_ms"]) for each in peer.got("conversation.item.truncate")]
    assert cuts == [("said1_1", 3000), ("said1_2", 0)]


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        (("incomplete", "max_output_tokens"), "incomplete"),
        (("incomplete", "content_filter"), "failed"),
        (("cancelled", "x"), "failed"),
    ],
)
async def test_a_reply_that_the_server_did_not_complete_is_not_reported_as_completed(ending, status):
    async with calling(Realtime(ending=ending)) as call:
        await spoken_turn(call)
        assert (await call.next("response.done"))["response"]["status"] == status


async def test_the_bill_has_the_servers_own_counts_also_of_an_interrupted_reply():
    async with calling(peer := Realtime(usage=USAGE)) as call:
        await spoken_turn(call)
        usage = (await call.next("response.done"))["response"]["usage"]
        peer.is_slow = True
        await spoken_turn(call)
        await call.next("response.output_audio.delta")
        await call.send("response.cancel")
        account = call.running.state.account
        await until(lambda: account.output_tokens == 100)
    assert usage["input_token_details"] == {"text_tokens": 30, "audio_tokens": 70, "cached_tokens": 20}
    assert account.input_tokens == 200
    assert account.token_kinds == {"input_audio_tokens": 140, "cached_tokens": 40, "output_audio_tokens": 80}


async def test_a_key_that_may_not_list_models_still_holds_calls_and_the_models_are_current():
    async with calling(peer := Realtime(models_status=403)) as call:
        await call.send("session.update", session={"audio": {"input": {"transcription": {"language": "de"}}}})
        await spoken_turn(call)
        await call.next("response.done")
    assert peer.settings["transcription"] == {"model": "gpt-transcribe", "languages": ["de"]}
