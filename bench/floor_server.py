"""The least that a server on the gateway's libraries can do: receive each message, and read its audio."""

import sys

import msgspec
import uvicorn


class Append(msgspec.Struct):
    audio: bytes = b""


async def app(scope, receive, send):
    await send({"type": "websocket.accept"})
    while (message := await receive())["type"] != "websocket.disconnect":
        decoder.decode(message.get("text") or "{}")


decoder = msgspec.json.Decoder(Append)
uvicorn.run(app, port=int(sys.argv[1]), ws="websockets-sansio", ws_per_message_deflate=False, lifespan="off")
