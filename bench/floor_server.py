"""The least that a Python server can do: picows receives each message, and msgspec reads its audio."""

import sys

import msgspec
import picows
import uvloop


class Append(msgspec.Struct):
    audio: bytes = b""


class Listener(picows.WSListener):
    def on_ws_frame(self, transport, frame):
        if frame.msg_type == picows.WSMsgType.TEXT:
            decoder.decode(frame.get_payload_as_memoryview())


async def main():
    server = await picows.ws_create_server(lambda _: Listener(), "127.0.0.1", int(sys.argv[1]))
    await server.serve_forever()


decoder = msgspec.json.Decoder(Append)
uvloop.run(main())
