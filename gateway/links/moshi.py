"""The link to Moshi's server and PersonaPlex's. A message is a byte for its kind, then Ogg Opus or text."""

import codecs
import re
from contextlib import suppress

import httpx
from msgspec.structs import replace
from websockets.exceptions import ConnectionClosed

from duplex.contract import Capabilities, Open
from duplex.errors import CallError
from duplex_codecs.ogg import OggReader, OggWriter
from gateway.base.tasks import peer_timeout
from gateway.links.base import CONNECT_TIMEOUT_S
from gateway.links.websocket.connection import open_socket
from gateway.links.websocket.frame_link import StreamingLink
from gateway.links.websocket.upstream import UpstreamEndpoint
from gateway.prompts import personaplex

HANDSHAKE, AUDIO, TEXT, ERROR = b"\0", b"\1", b"\2", b"\5"
PATH = "/api/chat"
CONTEXT_STEPS = 3000
# The tokenizer spells a rare letter as its bytes, each in a message of its own.
_BYTE_PIECE = re.compile(rb"<0x([0-9A-F]{2})>")


class MoshiLink(StreamingLink):
    def __init__(self, endpoint: UpstreamEndpoint) -> None:
        super().__init__(endpoint)
        self._writer, self._reader = OggWriter(self.input_rate, is_wideband=True), OggReader(self.input_rate)
        self._text = codecs.getincrementaldecoder("utf-8")("replace")

    async def begin(self) -> None:
        """The prompts are in the URL, so connecting has to wait for them."""

    async def open(self, call: Open) -> None:
        prompts = {"text_prompt": personaplex.text_prompt(call), "voice_prompt": personaplex.voice_file(call)}
        # It answers no ping before the handshake. After that, its audio shows that it is alive.
        await self.connect(
            self.endpoint.url_with(PATH, **prompts if self.capabilities.features else {}), ping_interval=None
        )

    async def finish(self) -> None:
        """The next caller's handshake waits until the server has noticed the close."""

    def not_opened(self, timeout_s: float) -> CallError:
        message = f"the model server sent no handshake in {timeout_s:.0f} s; it may have another call"
        return CallError("worker_busy", message)

    def frame(self, pcm: bytes) -> bytes:
        return AUDIO + self._writer.feed(pcm)

    def on_message(self, message: str | bytes, now: float) -> None:
        if isinstance(message, str):
            raise ValueError("it is text, and Moshi's are binary")
        kind, content = message[:1], message[1:]
        if kind == AUDIO:
            self.spoke(now, self._reader.feed(content), self.input_rate)
        elif kind == TEXT:
            self.spoke(
                now,
                text=self._text.decode(
                    _BYTE_PIECE.sub(lambda found: bytes.fromhex(found[1].decode()), content)
                ),
            )
        elif kind == HANDSHAKE and not self.opened.is_set():
            self.send_upstream(
                AUDIO + self._writer.headers()
            )  # PersonaPlex would throw earlier headers away.
            self.opened.set()
        elif kind == ERROR:
            self.failed("upstream_refused", f"the model server said: {content.decode(errors='replace')}")


class MoshiEndpoint(UpstreamEndpoint):
    link_type = MoshiLink

    @property
    def socket_url(self) -> str:
        return self.url_with(PATH)

    async def health(self) -> httpx.Response:
        return await self.get(self.http_url("/"))

    async def identify(self, health: httpx.Response) -> Capabilities:
        """Given no prompts, PersonaPlex drops the socket. Moshi greets, or is silent while it has a call."""
        moshi = replace(
            personaplex.FRAME_MODEL, name="moshi", context_tokens=self.context_size(None, CONTEXT_STEPS)
        )
        async with open_socket(
            self, self.parts._replace(path=self.parts.path.rstrip("/") or PATH, query="").geturl()
        ) as socket:
            try:
                with suppress(TimeoutError):
                    async with peer_timeout(CONNECT_TIMEOUT_S):
                        await socket.recv()
            except ConnectionClosed:
                return replace(personaplex.MODEL, name="personaplex", context_tokens=moshi.context_tokens)
        return moshi
