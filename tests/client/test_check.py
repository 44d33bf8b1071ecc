"""`check` passes a server that will do, and names what is wrong with one that will not."""

import asyncio

import pytest

from tests.support import stand_ins
from tests.support.media import DATA
from tests.support.model_servers import VllmOmni
from tests.support.servers import free_port, run


async def check(spec):
    result = await asyncio.to_thread(run, "check", spec, "--reference-audio", DATA / "q_see.wav")
    return result.returncode, result.stdout


async def test_a_good_server_passes():
    async with VllmOmni(unit_s=0.1, max_model_len=4096).running() as peer:
        status, printed = await check(f"{peer.url}?slots=2")
        assert all(session["closed"] for session in await peer.sessions())
    assert status == 0 and "FAILED" not in printed and "unknown" not in printed
    expected = [
        "MiniCPM-o-4_5",
        "4,096",
        "base frame takes",
        "composite too takes",
        "spoke",
        "stopped",
        "freed",
    ]
    assert [words for words in expected if words not in printed] == []


@pytest.mark.parametrize(
    ("options", "query", "advice"),
    [
        ({"composite_s": 1.1}, "", "composites=0"),
        ({"unit_s": 1.1}, "?composites=0", "faster GPU"),
        ({"stubborn": True, "reply": 9}, "", "more after an interrupt"),
        ({"max_sessions": 1}, "?slots=2", "slots=1"),
    ],
)
async def test_a_fault_fails_with_what_to_change(options, query, advice):
    async with VllmOmni(**options).running() as peer:
        status, printed = await check(peer.url + query)
    assert status == 1 and advice in printed.partition("FAILED")[2]


@pytest.mark.parametrize("kind", [stand_ins.MiniCpm, stand_ins.Chat])
async def test_the_other_links_can_be_checked(kind):
    async with kind().running() as model:
        status, printed = await check(model.url)
    assert status == 0 and "It spoke" in printed


async def test_a_server_that_is_not_there_fails():
    status, printed = await check(f"vllm-omni+ws://127.0.0.1:{free_port()}")
    assert status == 1 and "cannot be reached" in printed
