"""Calls over WebSocket."""

import asyncio
from contextlib import suppress

import msgspec
from starlette.websockets import WebSocket, WebSocketDisconnect

from duplex import effects as fx
from gateway.call import Call, new_call_id
from gateway.dialects.base import Dialect
from gateway.dialects.choice import choose_dialect
from gateway.settings import MAX_MESSAGE_BYTES
from gateway.switchboard import Switchboard
from gateway.tasks import race

WRITE_TIMEOUT_S = 10

_encode = msgspec.json.Encoder().encode


async def serve_websocket(socket: WebSocket, board: Switchboard) -> None:
    dialect = choose_dialect(socket)(new_call_id(), socket.query_params.get("model"))
    await socket.accept("realtime" if "realtime" in socket.scope.get("subprotocols", ()) else None)
    call = board.start_call(dialect.call_id, dialect.model)
    dialect.gather_audio(call.missing_samples)
    try:
        with suppress(WebSocketDisconnect):
            await race(_read(socket, dialect, call), _write(socket, dialect, call))
    except TimeoutError:
        call.end("slow_client")
    finally:
        call.end("connection_lost")


async def _read(socket: WebSocket, dialect: Dialect, call: Call) -> None:
    while (message := await socket.receive())["type"] == "websocket.receive":
        text = message.get("text") or message.get("bytes") or ""
        if len(text) > MAX_MESSAGE_BYTES:
            call.tell(fx.Problem("event_too_large", f"a message may hold at most {MAX_MESSAGE_BYTES} bytes"))
            continue
        for event, event_id in dialect.decode(text):
            if isinstance(event, fx.News):
                call.tell(event)
            else:
                await call.submit(event, event_id)


async def _write(socket: WebSocket, dialect: Dialect, call: Call) -> None:
    while True:
        news = await call.outbox.get()
        async with asyncio.timeout(WRITE_TIMEOUT_S):
            for message in dialect.encode(news):
                await socket.send_text(_encode(message).decode())
            if isinstance(news, fx.Ended):
                await socket.close(1011 if news.failed else 1000, news.reason)
                return
