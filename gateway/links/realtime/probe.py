"""Finds out what a Realtime server takes, by trying it in a session of the gateway's own."""

from contextlib import suppress
from typing import NamedTuple

import msgspec
from websockets.asyncio.client import ClientConnection

from duplex_codecs.pictures import blank_jpeg
from gateway.base.tasks import peer_timeout
from gateway.links.base import CONNECT_TIMEOUT_S
from gateway.links.websocket.upstream import Message
from gateway.protocols.inline import data_url
from gateway.protocols.server_events import ServerEvent, ServerSession, decode_event


class Abilities(NamedTuple):
    history: bool = True  # It takes system and assistant messages.
    images: bool = True
    transcription: bool = True


async def probe(
    socket: ClientConnection, greeting: ServerSession, nothing: Message, transcribe: Message
) -> Abilities:
    """Errors need not name their cause, so each try is followed by `nothing`, an empty update."""

    async def answers(*messages: Message) -> list[ServerEvent]:
        for message in (*messages, nothing):
            await socket.send(msgspec.json.encode(message), text=True)
        events = [decode_event(await socket.recv())]
        while events[-1].type != "session.updated":
            events.append(decode_event(await socket.recv()))
        return events

    async def takes(role: str, part: Message) -> bool:
        item = {"type": "message", "role": role, "content": [part]}
        return all(
            each.type != "error" for each in await answers({"type": "conversation.item.create", "item": item})
        )

    with suppress(TimeoutError, ValueError):  # Then each call finds out for itself.
        async with peer_timeout(CONNECT_TIMEOUT_S):
            history = await takes("system", {"type": "input_text", "text": "Hello."})
            images = await takes(
                "user", {"type": "input_image", "image_url": data_url("image/jpeg", blank_jpeg())}
            )
            updated = (await answers(transcribe))[-1].session
            return Abilities(
                history, images, greeting.transcription is not None or updated.transcription is not None
            )
    return Abilities()
