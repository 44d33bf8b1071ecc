"""A backend's own socket to a call that a browser holds."""

from contextlib import suppress

from msgspec import UNSET
from msgspec.structs import replace
from starlette.websockets import WebSocket, WebSocketDisconnect

from duplex import effects as fx
from duplex.config import Origin
from duplex.events import Configure
from gateway.base.logs import current_call
from gateway.base.tasks import race
from gateway.calls.call import Call
from gateway.calls.outbox import Outbox
from gateway.calls.side_channels import SideChannel
from gateway.dialects.base import Dialect, Translated
from gateway.protocols.inline import AudioChunk
from gateway.transports.reader import MessageReader
from gateway.transports.websocket.sockets import as_text, controls, receive, send


class _SideReader(MessageReader):
    """What a dialect answers by itself stays on this socket, so that the browser's formats do not change."""

    def __init__(self, call: Call, dialect: Dialect, channel: SideChannel) -> None:
        super().__init__(call, dialect)
        self._channel = channel

    async def route(self, event: Translated, event_id: str | None = None, origin: Origin = "backend") -> None:
        if isinstance(event, AudioChunk):
            event = fx.Problem("invalid_event", "a side channel takes no microphone audio", event_id=event_id)
        if isinstance(event, Configure) and event.unit_reports is not UNSET:
            self._channel.unit_reports, event = event.unit_reports, replace(event, unit_reports=UNSET)
        if isinstance(event, fx.Unsupported):
            self._call.stats.observe(event)
        if not isinstance(event, fx.ClientUpdate):
            await super().route(event, event_id, origin)
        elif not self._channel.outbox.crowded:
            self._channel.outbox.put(event)


async def serve_side_channel(socket: WebSocket, call: Call, dialect: Dialect) -> None:
    async def read(reader: MessageReader) -> None:
        while (text := await receive(socket)) is not None:
            await reader.on_message(text)
            del text  # It may be large, and the next may be long in coming.

    async def write(outbox: Outbox) -> None:
        while not isinstance(update := await outbox.get(), fx.Ended):
            await send(socket, map(as_text, dialect.encode(update)))
        await send(socket, map(as_text, dialect.encode(update)), dialect.close_frame(update.reason))

    current_call.set(call.names)
    controls(socket).admit()
    joined = call.side_channels.join(call.introduction(), dialect.side_channel_hears)
    with joined as channel, suppress(WebSocketDisconnect, TimeoutError):
        await race(read(_SideReader(call, dialect, channel)), write(channel.outbox))
