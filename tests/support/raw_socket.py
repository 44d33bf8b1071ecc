"""A WebSocket client of our own, byte by byte, so that it judges any library that the server may use."""

import asyncio
import json
import socket
import struct
from contextlib import asynccontextmanager

CONTINUATION, TEXT, BINARY, CLOSE, PING, PONG = 0, 1, 2, 8, 9, 10
HEADERS = {
    "Host": "localhost",
    "Upgrade": "websocket",
    "Connection": "Upgrade",
    "Sec-WebSocket-Key": "MDEyMzQ1Njc4OWFiY2RlZg==",
    "Sec-WebSocket-Version": "13",
}


def head(opcode, length, fin=True, reserved=0):
    """The mask is all zeros, so the payload follows as it is."""
    size = bytes([0x80 | length]) if length < 126 else struct.pack(">BQ", 0xFF, length)
    return bytes([0x80 * fin | reserved << 4 | opcode]) + size + bytes(4)


def frame(opcode, payload=b"", **bits):
    return head(opcode, len(payload), **bits) + payload


class RawSocket:
    def __init__(self, reader, writer, status):
        self.reader, self.writer, self.status = reader, writer, status

    async def write(self, *frames):
        self.writer.write(b"".join(frames))
        await self.writer.drain()

    async def send(self, type, **fields):
        await self.write(frame(TEXT, json.dumps({"type": type, **fields}).encode()))

    async def read_frame(self):
        async with asyncio.timeout(30):
            first, length = await self.reader.readexactly(2)
            assert first in {0x80 | kind for kind in (TEXT, CLOSE, PING, PONG)} and length < 128, "corrupt"
            if length >= 126:
                length = int.from_bytes(await self.reader.readexactly(2 if length == 126 else 8))
            return first & 15, await self.reader.readexactly(length)

    async def next(self, *types):
        while True:
            opcode, payload = await self.read_frame()
            assert opcode != CLOSE, payload
            if opcode == TEXT and (event := json.loads(payload))["type"] in types:
                return event

    async def close_code(self):
        while (found := await self.read_frame())[0] != CLOSE:
            pass
        return int.from_bytes(found[1][:2])


@asynccontextmanager
async def raw_socket(server, path="/v1/realtime", method="GET", receive_buffer=None, **headers):
    host, port = server.address.split(":")
    with socket.socket() as plain:
        if receive_buffer:
            plain.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        plain.connect((host, int(port)))
        reader, writer = await asyncio.open_connection(sock=plain)
        given = HEADERS | {name.replace("_", "-"): value for name, value in headers.items()}
        lines = [f"{method} {path} HTTP/1.1", *(f"{name}: {value}" for name, value in given.items())]
        writer.write("\r\n".join([*lines, "", ""]).encode())
        try:
            yield RawSocket(reader, writer, int((await reader.readuntil(b"\r\n\r\n")).split()[1]))
        finally:
            writer.transport.abort()
            await asyncio.sleep(0)
