"""The key or secret that a request carries, and what it was found to allow."""

from typing import Any, NamedTuple

from starlette.requests import HTTPConnection

from duplex.errors import Refusal

MAX_SECRET_LIFETIME_S = 7200
KEY_SUBPROTOCOL = "openai-insecure-api-key."

GEMINI_SECRET = "auth_tokens/"  # Google's clients know a secret by this prefix.


class Permit(NamedTuple):
    """`key_id` names a key without revealing it. A client secret may come with a `session`."""

    key_id: str = ""
    session: dict[str, Any] | None = None
    expired: bool = False
    secret_id: str | None = None
    is_locked: bool = False
    is_for_one_call: bool = False

    def unexpired(self) -> "Permit":
        if self.expired:
            raise Refusal("invalid_api_key", "the client secret has expired", "expired")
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
