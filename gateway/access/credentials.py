"""The key or secret that a request carries, and what it was found to allow."""

from typing import Annotated, Any, NamedTuple

from msgspec import Meta, Struct
from starlette.requests import HTTPConnection

from duplex.errors import CallError
from gateway.base.tenants import Tenant

MAX_SECRET_LIFETIME_S = 7200
KEY_SUBPROTOCOL = "openai-insecure-api-key."

GEMINI_SECRET = "auth_tokens/"  # Google's clients know a secret by this prefix.


Metadata = Annotated[
    dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]], Meta(max_length=16)
]


class Terms(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A term that is not known is refused, because it could not be enforced."""

    locked: bool = False
    one_call: bool = False
    backend_tools: bool = False
    metadata: Metadata = {}
    max_duration_s: Annotated[float, Meta(ge=1, le=1e9)] | None = None
    record: bool | None = None


class Permit(NamedTuple):
    """A client secret may come with a `session` and `terms`."""

    tenant: Tenant
    key_id: str = ""
    session: dict[str, Any] | None = None
    expired: bool = False
    secret_id: str | None = None
    terms: Terms = Terms()
    issued_at: float = 0

    def unexpired(self) -> "Permit":
        if self.expired:
            raise CallError("invalid_api_key", "the client secret has expired", "expired")
        return self


def token_of(request: HTTPConnection) -> str:
    scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() in ("bearer", "token"):
        return credentials.strip().removeprefix(GEMINI_SECRET)
    for protocol in request.scope.get("subprotocols", ()):
        if protocol.startswith(KEY_SUBPROTOCOL):
            return str(protocol.removeprefix(KEY_SUBPROTOCOL))
    places = [request.headers.get(name) for name in ("x-goog-api-key", "api-key")]
    places += map(request.query_params.get, ("token", "key", "access_token", "api-key"))
    return next(filter(None, places), "").removeprefix(GEMINI_SECRET)
