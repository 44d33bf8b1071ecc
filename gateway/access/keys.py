"""Who may use the gateway: API keys, client secrets for browsers, and the Origin check."""

import base64
import hmac
import logging
import secrets
import zlib
from time import time
from typing import Any
from urllib.parse import urlsplit

import msgspec
from cryptography.fernet import Fernet, InvalidToken
from starlette.requests import HTTPConnection

from duplex.errors import CallError
from gateway.access.credentials import Permit, Terms, token_of
from gateway.base.network import is_loopback
from gateway.base.settings import Settings
from gateway.base.tenants import Tenants, id_of_key

log = logging.getLogger(__name__)

MAX_LOGGED_ORIGINS = 100
# A secret carries its session, and must fit in a header.
MAX_SECRET_LENGTH = 6000


class _Secret(msgspec.Struct, array_like=True):
    id: str
    issued_at: float
    expires_at: int
    session: dict[str, Any]
    terms: Terms


class Access:
    def __init__(self, settings: Settings, tenants: Tenants) -> None:
        self._tenants = tenants
        self._can_record = bool(settings.record)
        self._origins = {origin.rstrip("/").lower() for origin in settings.allowed_origins}
        self._refused_origins: set[str] = set()
        self._any_host = tenants.are_required or not is_loopback(settings.host)

    def admit(self, request: HTTPConnection, key_only: bool = False, returning: bool = False) -> Permit:
        """A call may outlive its secret, so for a client `returning` to one the permit may have expired."""
        self._check_origin(request)
        token = token_of(request)
        key, tenant = self._tenants.by_key_id.get(key_id := id_of_key(token), ("", None))
        if tenant and hmac.compare_digest(token.encode(errors="replace"), key.encode()):
            return Permit(tenant, key_id)
        if token.startswith("ek_") and not key_only:
            return self._redeem(token) if returning else self._redeem(token).unexpired()
        if self._tenants.are_required:
            cause = "wrong" if token else "missing"
            raise CallError("invalid_api_key", f"the API key is {cause}", cause)
        return Permit(self._tenants.anyone)

    def client_secret(self, permit: Permit, expires_at: int, session: dict[str, Any], terms: Terms) -> str:
        """Encrypted with the key that asked for it, so every gateway that has the key honours it."""
        if terms != Terms() and not permit.key_id:
            message = "a secret's terms mean nothing without --api-key or --tenants"
            raise CallError("invalid_value", message, "gateway")
        if terms.record and not self._can_record:
            raise CallError("invalid_value", "this gateway was started without --record", "gateway.record")
        content = msgspec.json.encode(_Secret(secrets.token_urlsafe(12), time(), expires_at, session, terms))
        body = self._cipher(permit.key_id).encrypt(zlib.compress(content)).decode().rstrip("=")
        if len(secret := f"ek_{permit.key_id}.{body}") > MAX_SECRET_LENGTH:
            message = "the session is too large for a client secret; send long values with session.update"
            raise CallError("invalid_value", message, "session")
        return secret

    def _redeem(self, secret: str) -> Permit:
        key_id, _, body = secret.removeprefix("ek_").partition(".")
        known = self._tenants.by_key_id if self._tenants.are_required else {"": ("", self._tenants.anyone)}
        try:
            if len(secret) > MAX_SECRET_LENGTH or key_id not in known:
                raise InvalidToken
            content = zlib.decompress(self._cipher(key_id).decrypt(body + "=" * (-len(body) % 4)))
            found = msgspec.json.decode(content, type=_Secret)
        except (InvalidToken, ValueError, zlib.error):
            raise CallError("invalid_api_key", "the client secret is not valid", "wrong") from None
        expired = time() >= found.expires_at
        return Permit(
            known[key_id][1], key_id, found.session, expired, found.id, found.terms, found.issued_at
        )

    def _cipher(self, key_id: str) -> Fernet:
        if key_id and key_id not in self._tenants.by_key_id:  # The tenants were read again meanwhile.
            raise CallError("invalid_api_key", "the API key is wrong", "wrong")
        key = key_id and self._tenants.by_key_id[key_id][0]
        return Fernet(base64.urlsafe_b64encode(hmac.digest(key.encode(), b"client-secret", "sha256")))

    def _check_origin(self, request: HTTPConnection) -> None:
        origin = request.headers.get("origin", "").lower()
        if not origin or self._origins & {origin, "*"}:
            return
        host = request.headers.get("host", "").lower()
        # The loopback test stops DNS rebinding: a site could point its own name at 127.0.0.1.
        if origin.partition("://")[2] != host or not (self._any_host or is_loopback(_hostname(host))):
            if origin[:200] not in self._refused_origins and len(self._refused_origins) < MAX_LOGGED_ORIGINS:
                self._refused_origins.add(origin[:200])
                log.warning(
                    "a page at %r was refused; if it is yours, name it with --allow-origin", origin[:200]
                )
            raise CallError(
                "origin_not_allowed", "pages of this origin may not use the gateway; see --allow-origin"
            )


def _hostname(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""
