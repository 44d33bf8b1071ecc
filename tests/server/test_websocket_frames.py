"""Our WebSocket on picows, frame by frame."""

import asyncio
import json

import pytest
from websockets.frames import Frame, Opcode

from gateway.server import websocket
from tests.support.clients import client

HEARTBEAT = json.dumps({"type": "session.heartbeat"})


async def test_a_message_in_fragments_with_a_ping_between_them(echo):
    async def fragments():
        yield HEARTBEAT[:5]
        await (await call.socket.ping())
        yield HEARTBEAT[5:]

    async with client(echo) as call:
        await call.socket.send(fragments())
        assert await call.next("session.heartbeat_ack")


@pytest.mark.parametrize(
    ("frames", "code"),
    [
        ([Frame(Opcode.CONT, b"x")], 1002),
        ([Frame(Opcode.TEXT, b"x", fin=False), Frame(Opcode.TEXT, b"x")], 1002),
        ([Frame(Opcode.TEXT, b"\xff")], 1007),
        ([Frame(Opcode.TEXT, bytes(1001))], 1009),
        ([Frame(Opcode.TEXT, bytes(600), fin=False), Frame(Opcode.CONT, bytes(600), fin=False)], 1009),
    ],
)
async def test_a_broken_frame_closes_its_socket_with_the_right_code(echo, monkeypatch, frames, code):
    monkeypatch.setattr(websocket, "MAX_FRAME_BYTES", 1000)
    async with client(echo) as call:
        call.socket.transport.write(b"".join(frame.serialize(mask=True) for frame in frames))
        await call.rest()
    assert call.socket.close_code == code


@pytest.mark.parametrize(
    ("path", "key", "status"), [("/v1/realtime", "", b"400"), ("/nowhere/else", "a2V5", b"403")]
)
async def test_a_bad_handshake_gets_an_http_error(echo, path, key, status):
    reader, writer = await asyncio.open_connection(*echo.address.split(":"))
    lines = [
        f"GET {path} HTTP/1.1",
        "Host: x",
        "Upgrade: websocket",
        "Connection: Upgrade",
        f"Sec-WebSocket-Key: {key}",
    ]
    writer.write("\r\n".join([*lines, "", ""]).encode())
    assert (await reader.read()).split()[1] == status and not echo.registry.calls
    writer.close()
