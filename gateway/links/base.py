"""What the gateway needs from any way of reaching a model."""

from abc import ABC, abstractmethod
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from duplex.contract import Answer, Capabilities, Request
from gateway.pool.spec import shown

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


class Backend(ABC):
    """A worker's address."""

    # A child process is known to be absent until its model has loaded.
    starts_late = False

    def __init__(self, url: str, secret: str | None = None) -> None:
        self.url = url
        self.name = shown(url)
        self.secret = secret

    @abstractmethod
    async def probe(self) -> Capabilities:
        """Check its health without taking a slot."""

    @abstractmethod
    def connect(self) -> AbstractAsyncContextManager[Link]:
        """Leaving the context waits until the worker has really finished with the call."""
