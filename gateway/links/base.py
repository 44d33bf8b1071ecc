"""What the gateway needs from any way of reaching a model."""

import ssl
from abc import ABC, abstractmethod
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Annotated, Protocol
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

import httpx
import msgspec

from duplex.contract import Answer, Capabilities, Request
from gateway.base.errors import UserError
from gateway.base.worker_spec import shown
from gateway.protocols.chat_completions import ServedModel

CONNECT_TIMEOUT_S = 3
# How long a worker gets to finish with a call before its slot is offered again.
FINISH_TIMEOUT_S = 10


class LinkError(Exception):
    """The worker is gone or unreachable. Clients are told the cause, never the address."""

    is_draining = False  # Nothing is wrong, but the worker takes no new call just now.

    def __init__(self, worker: str, cause: str) -> None:
        super().__init__(f"worker {worker}: {cause}")
        self.cause = cause


def why_unreachable(error: BaseException) -> str:
    if isinstance(error, FileNotFoundError):  # A child process makes its socket once it has loaded.
        return "it has not started yet"
    cause: BaseException | None = error
    while cause and not isinstance(cause, ssl.SSLError):
        cause = cause.__cause__ or cause.__context__
    if isinstance(cause, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted ({cause.verify_message}); ?certificate=FILE trusts one"
    return "it does not speak TLS" if cause else f"it cannot be reached ({type(error).__name__})"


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
    _clients: dict[ssl.SSLContext | None, httpx.AsyncClient] = field(default_factory=dict)

    def http(self, trust: ssl.SSLContext | None) -> httpx.AsyncClient:
        if trust not in self._clients:
            # Slots already bound the connections. `mounts` turns off proxies that the environment sets.
            limits = httpx.Limits(max_connections=None)
            self._clients[trust] = httpx.AsyncClient(
                timeout=CONNECT_TIMEOUT_S, limits=limits, mounts={"all://": None}, verify=trust or True
            )
        return self._clients[trust]

    async def aclose(self) -> None:
        for client in self._clients.values():
            await client.aclose()


class Overrides(msgspec.Struct, frozen=True):
    """The keys of a worker's URL that tell the gateway what the server itself cannot."""

    context: Annotated[int, msgspec.Meta(ge=1024)] | None = None
    window: Annotated[int, msgspec.Meta(ge=0)] | None = None
    composites: bool = True
    transcription: str | None = None
    certificate: str | None = None

    def __post_init__(self) -> None:
        if 0 < (self.window or 0) < 1024:
            raise ValueError("window must be 0 or at least 1024")


class WorkerEndpoint(ABC):
    """A worker's address."""

    # True for a child process, which is unreachable while it loads. That is not worth a warning.
    starts_late = False
    key_hint = "; check the URL's scheme, path and key"

    def __init__(self, url: str, options: LinkOptions) -> None:
        """A password in `url` is the server's API key, and its fragment is the model's name."""
        parts = urlsplit(url)
        self.options = options
        self.name = shown(url)
        self.model = unquote(parts.fragment)
        self.headers = {"Authorization": f"Bearer {unquote(parts.password)}"} if parts.password else {}
        scheme, netloc = parts.scheme.rpartition("+")[2], parts.netloc.rpartition("@")[2]
        query = dict(parse_qsl(parts.query, keep_blank_values=True))
        ours = {key: query.pop(key) for key in Overrides.__struct_fields__ if key in query}
        try:
            self.overrides = msgspec.convert(ours, Overrides, strict=False)
        except msgspec.ValidationError as error:
            raise UserError(f"--worker {self.name}: {error}".replace("$.", "?")) from error
        self.parts = parts._replace(scheme=scheme, netloc=netloc, query=urlencode(query), fragment="")
        # The server's own name for its model.
        self.served_model = self.model or None
        self._context_note = ""
        self.trust = self._trust_only(self.overrides.certificate) if self.overrides.certificate else None

    @property
    def http(self) -> httpx.AsyncClient:
        return self.options.http(self.trust)

    def _trust_only(self, file: str) -> ssl.SSLContext:
        """A certificate that a server has made for itself rarely has the name under which it is reached."""
        if self.parts.scheme not in ("wss", "https"):
            raise UserError(f"--worker {self.name}: ?certificate needs wss or https")
        try:
            trust = ssl.create_default_context(cafile=file)
        except OSError as error:
            raise UserError(
                f"--worker {self.name}: ?certificate={file} is no PEM file that can be read"
            ) from error
        trust.check_hostname, trust.verify_flags = False, ssl.VERIFY_X509_PARTIAL_CHAIN
        return trust

    @abstractmethod
    async def probe(self) -> Capabilities:
        """Check its health without taking a slot."""

    @abstractmethod
    def connect(self) -> AbstractAsyncContextManager[Link]:
        """Leaving the context waits until the worker has really finished with the call."""

    def loading_progress(self) -> str:
        """How far the worker has loaded, if the gateway can know."""
        return ""

    def adjusted(self, capabilities: Capabilities) -> Capabilities:
        composites = capabilities.composites and self.overrides.composites
        return msgspec.structs.replace(capabilities, composites=composites)

    def context_size(self, reported: int | None, assumed: int) -> int:
        size = self.overrides.context or reported or assumed
        source = "from ?context=" if self.overrides.context else "from the server" if reported else "assumed"
        self._context_note = f"a context of {size:,} tokens ({source})"
        return size

    def choose_model(self, models: list[ServedModel]) -> ServedModel | None:
        """The gateway's name for a model may be its own, if the server has only one."""
        only = models[0] if models and (len(models) == 1 or not self.model) else None
        served = only or next((model for model in models if model.id == self.model), None)
        self.served_model = served.id if served else self.model or None
        return served

    def describe(self, capabilities: Capabilities) -> str:
        """What `probe` found, for an operator."""
        size = capabilities.context_tokens
        # Naming these shows up an option of ours that was misspelt. Their values may be secret.
        passed_on = " ".join(f"?{key}" for key, _ in parse_qsl(self.parts.query))
        facts = [
            capabilities.name,
            "duplex" if capabilities.duplex else "turn-based",
            capabilities.step_ms < 1000 and f"a step of {capabilities.step_ms} ms",
            self._context_note
            or (size and not capabilities.sliding_window and f"a context of {size:,} tokens"),
            size
            and (f"a sliding window of {size:,}" if capabilities.sliding_window else "rolled over when full"),
            "no images"
            if not capabilities.pictures
            else "with composites"
            if capabilities.composites
            else "no composites",
            passed_on and f"not the gateway's options, so passed to the server: {passed_on}",
        ]
        return ", ".join(fact for fact in facts if fact and isinstance(fact, str))

    async def get(self, url: str, refusals: tuple[int, ...] = (401, 403)) -> httpx.Response:
        try:
            response = await self.http.get(url, headers=self.headers)
        except httpx.HTTPError as error:
            raise LinkError(self.name, why_unreachable(error)) from error
        if response.status_code >= 500 or response.status_code in refusals:
            raise LinkError(self.name, f"it answered HTTP {response.status_code}")
        return response
