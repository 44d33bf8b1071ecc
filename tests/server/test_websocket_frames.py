"""The WebSocket, frame by frame."""

import asyncio
import base64
import gc
import json
import struct
import tracemalloc
from contextlib import AsyncExitStack, suppress

import pytest

from duplex import Capabilities, Model
from gateway.base.settings import MAX_MESSAGE_BYTES
from gateway.models.echo import Echo
from gateway.server.connections import MAX_FRAGMENTS
from tests.support.media import noise
from tests.support.raw_socket import BINARY, CLOSE, CONTINUATION, PING, PONG, TEXT, frame, head, raw_socket
from tests.support.servers import command, gateway_for, worker

HEARTBEAT = json.dumps({"type": "session.heartbeat"}).encode()
STORY = noise(90, 24_000)


class Storyteller(Model):
    capabilities = Capabilities(duplex=False)

    async def respond(self, prompt):
        at = 0
        while at < len(STORY):
            size = 7000 + at * 7 % 3001 * 2
            yield {"audio": STORY[at : at + size]}
            at += size


async def test_a_slow_reader_gets_every_message_whole(tmp_path):
    """The real command, because its event loop is not the one that the tests run on."""
    async with worker(Storyteller()) as served:
        started = command(tmp_path, "serve", "--worker", served.url)
        server, heard = await asyncio.to_thread(started.__enter__), []
        try:
            async with raw_socket(server, receive_buffer=4096) as call:
                await call.send("response.create")
                await call.next("response.created")
                await asyncio.sleep(4)
                while "delta" in (event := await call.next("response.output_audio.delta", "response.done")):
                    heard.append(base64.b64decode(event["delta"]))
        finally:
            await asyncio.to_thread(started.__exit__, None, None, None)
    assert b"".join(heard) == STORY


@pytest.mark.parametrize("connection", ["keep-alive, Upgrade", "upgrade"])
async def test_any_connection_header_that_the_standard_allows_gets_a_call(echo, connection):
    async with raw_socket(echo, Connection=connection) as call:
        assert call.status == 101 and await call.next("session.created")


@pytest.mark.parametrize(
    ("request_", "statuses"),
    [
        ({"method": "POST"}, (400, 405)),
        ({"Sec_WebSocket_Key": ""}, (400,)),
        ({"Sec_WebSocket_Version": "8"}, (400, 426)),
        ({"path": "/nowhere/else"}, (404,)),
    ],
)
async def test_a_bad_handshake_gets_an_http_error(echo, request_, statuses):
    async with raw_socket(echo, **request_) as refused:
        assert refused.status in statuses and not echo.registry.calls


async def test_a_message_in_fragments_with_a_ping_between_them(echo):
    async with raw_socket(echo) as call:
        await call.write(frame(TEXT, HEARTBEAT[:5], fin=False), frame(PING, b"there?"))
        while await call.read_frame() != (PONG, b"there?"):
            pass
        await call.write(frame(CONTINUATION, HEARTBEAT[5:]))
        assert await call.next("session.heartbeat_ack")


BROKEN = {
    "a stray continuation": (frame(CONTINUATION, b"x"), 1002),
    "a message in a message": (frame(TEXT, b"x", fin=False) + frame(TEXT, b"x"), 1002),
    **{f"reserved bits {bits}": (frame(TEXT, HEARTBEAT, reserved=bits), 1002) for bits in (4, 2, 1)},
    **{f"close code {code}": (frame(CLOSE, struct.pack(">H", code)), 1002) for code in (0, 1006, 5000)},
    "no UTF-8": (frame(TEXT, b"\xff"), 1007),
    "too large": (head(TEXT, 2 * MAX_MESSAGE_BYTES + 1), 1009),
    "too large in all": (frame(TEXT, b"x", fin=False) + head(CONTINUATION, 2 * MAX_MESSAGE_BYTES), 1009),
    "endless": (frame(TEXT, fin=False) + frame(CONTINUATION, fin=False) * MAX_FRAGMENTS, 1009),
}


@pytest.mark.parametrize("fault", BROKEN)
async def test_a_broken_frame_closes_its_socket_with_the_right_code(echo, fault):
    frames, code = BROKEN[fault]
    async with raw_socket(echo) as call:
        await call.next("session.created")
        await call.write(frames)
        assert await call.close_code() == code


async def test_a_large_message_is_freed_once_it_is_handled(echo):
    large = json.dumps({"type": "session.heartbeat", "padding": "x" * 15_000_000}).encode()
    ways = [frame(TEXT, large), frame(BINARY, large), frame(TEXT, fin=False) + frame(CONTINUATION, large)]
    tracemalloc.start()
    try:
        async with AsyncExitStack() as stack:
            for message in ways:
                call = await stack.enter_async_context(raw_socket(echo))
                await call.write(message)
                await call.next("session.heartbeat_ack")
            gc.collect()
            assert tracemalloc.get_traced_memory()[0] < len(large)
    finally:
        tracemalloc.stop()


async def test_a_caller_in_line_cannot_begin_a_message_over_the_limit():
    async with gateway_for(Echo(), slots=1) as server, raw_socket(server) as first:
        await first.next("session.created")
        async with raw_socket(server) as waiting:
            await waiting.next("session.queued")
            with suppress(ConnectionError):
                await waiting.write(head(TEXT, MAX_MESSAGE_BYTES + 1))
            assert await waiting.close_code() == 1009
