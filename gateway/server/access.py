"""Who may use the gateway: API keys, client secrets for browsers, and the Origin check."""

import hashlib
import hmac
from time import time
from typing import Any
from urllib.parse import urlsplit

from itsdangerous import BadData, URLSafeSerializer
from starlette.requests import HTTPConnection

from duplex.errors import Refusal
from gateway.base.network import is_loopback
from gateway.base.settings import Settings
from gateway.transports.credentials import Permit, token_of

# A secret carries its session, and must fit in a header.
MAX_SECRET_LENGTH = 6000


class Access:
    def __init__(self, settings: Settings) -> None:
        self._keys = {hashlib.sha256(key.encode()).hexdigest()[:12]: key for key in settings.api_keys}
        self._origins = {origin.rstrip("/").lower() for origin in settings.allowed_origins}
        self._any_host = bool(self._keys) or not is_loopback(settings.host)

    def admit(self, request: HTTPConnection, key_only: bool = False, resuming: bool = False) -> Permit:
        """A call may outlive its secret, so for `resuming` one the permit may have expired."""
        self._check_origin(request)
        token = token_of(request)
        if token.startswith("ek_") and not key_only and token not in self._keys.values():
            return self._redeem(token) if resuming else self._redeem(token).unexpired()
        for key_id, key in self._keys.items():
            if hmac.compare_digest(token.encode(errors="replace"), key.encode()):
                return Permit(key_id)
        if self._keys:
            raise Refusal("invalid_api_key", "the API key is missing or wrong")
        return Permit()

    def client_secret(self, permit: Permit, lifetime_s: int, session: dict[str, Any]) -> tuple[str, int]:
        """Signed with the key that asked for it, so every gateway that has the key honours it."""
        expires_at = int(time()) + lifetime_s
        secret = f"ek_{permit.key_id}.{self._signer(permit.key_id).dumps([expires_at, session])}"
        if len(secret) > MAX_SECRET_LENGTH:
            message = "the session is too large for a client secret; send long values with session.update"
            raise Refusal("invalid_value", message, "session")
        return secret, expires_at

    def _redeem(self, secret: str) -> Permit:
        key_id, _, signed = secret.removeprefix("ek_").partition(".")
        try:
            if len(secret) > MAX_SECRET_LENGTH or key_id not in (self._keys or [""]):
                raise BadData("unknown key")
            expires_at, session = self._signer(key_id).loads(signed)
            expired = time() >= expires_at
        except (BadData, ValueError, TypeError):
            raise Refusal("invalid_api_key", "the client secret is not valid") from None
        return Permit(key_id, session if isinstance(session, dict) else None, expired, is_secret=True)

    def _signer(self, key_id: str) -> URLSafeSerializer:
        options = {"digest_method": hashlib.sha256, "key_derivation": "hmac"}
        return URLSafeSerializer(self._keys.get(key_id, ""), salt="client-secret", signer_kwargs=options)

    def _check_origin(self, request: HTTPConnection) -> None:
        origin = request.headers.get("origin", "").lower()
        if not origin or self._origins & {origin, "*"}:
            return
        host = request.headers.get("host", "").lower()
        # The loopback test stops DNS rebinding: a site could point its own name at 127.0.0.1.
        if origin.partition("://")[2] != host or not (self._any_host or is_loopback(_hostname(host))):
            raise Refusal(
                "origin_not_allowed", "pages of this origin may not use the gateway; see --allow-origin"
            )


def _hostname(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""
