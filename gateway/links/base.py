"""What the gateway needs from any way of reaching a model."""

from abc import ABC, abstractmethod
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol
from urllib.parse import unquote, urlsplit

import httpx

from duplex.contract import Answer, Capabilities, Request
from gateway.spec import shown

CONNECT_TIMEOUT_S = 3
# How long a worker gets to finish with a call before its slot is offered again.
FINISH_TIMEOUT_S = 10


class LinkError(Exception):
    """The worker is gone or unreachable. Clients are told the cause, never the address."""

    def __init__(self, worker: str, cause: str) -> None:
        super().__init__(f"worker {worker}: {cause}")
        self.cause = cause


class Link(Protocol):
    """One call's connection to its worker. Both methods raise `LinkError` once it is lost."""

    capabilities: Capabilities

    async def send(self, request: Request) -> None: ...

    async def receive(self) -> Answer: ...


@dataclass
class LinkOptions:
    """What all of a gateway's links share."""

    secret: str | None = None
    reference_audio: bytes | None = None

    @cached_property
    def http(self) -> httpx.AsyncClient:
        # Slots bound the connections. A proxy meant for the internet is the wrong way to a worker.
        return httpx.AsyncClient(
            timeout=CONNECT_TIMEOUT_S, limits=httpx.Limits(max_connections=None), mounts={"all://": None}
        )

    async def close(self) -> None:
        if "http" in vars(self):
            await self.http.aclose()


class Backend(ABC):
    """A worker's address."""

    # A child process is known to be absent until its model has loaded.
    starts_late = False

    def __init__(self, url: str, options: LinkOptions) -> None:
        """A password in `url` is the server's API key, and its fragment is the model's name."""
        parts = urlsplit(url)
        self.options = options
        self.name = shown(url)
        self.model = unquote(parts.fragment)
        self.headers = {"Authorization": f"Bearer {unquote(parts.password)}"} if parts.password else {}
        scheme, netloc = parts.scheme.rpartition("+")[2], parts.netloc.rpartition("@")[2]
        self.parts = parts._replace(scheme=scheme, netloc=netloc, fragment="")

    @abstractmethod
    async def probe(self) -> Capabilities:
        """Check its health without taking a slot."""

    @abstractmethod
    def connect(self) -> AbstractAsyncContextManager[Link]:
        """Leaving the context waits until the worker has really finished with the call."""
