"""Who may use the gateway: API keys, client secrets for browsers, and the Origin check."""

import base64
import hashlib
import hmac
import secrets
import zlib
from time import time
from typing import Any
from urllib.parse import urlsplit

import msgspec
from cryptography.fernet import Fernet, InvalidToken
from itsdangerous import BadData, URLSafeSerializer
from starlette.requests import HTTPConnection

from duplex.errors import Refusal
from gateway.base.network import is_loopback
from gateway.base.settings import Settings
from gateway.base.tenants import Tenants, id_of_key
from gateway.transports.credentials import Permit, Terms, token_of

# A secret carries its session, and must fit in a header.
MAX_SECRET_LENGTH = 6000
_SEALED = "sealed."


class Access:
    def __init__(self, settings: Settings, tenants: Tenants) -> None:
        self._tenants = tenants
        self._origins = {origin.rstrip("/").lower() for origin in settings.allowed_origins}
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
            raise Refusal("invalid_api_key", f"the API key is {cause}", cause)
        return Permit(self._tenants.anyone)

    def client_secret(self, permit: Permit, expires_at: int, session: dict[str, Any], terms: Terms) -> str:
        """Made with the key that asked for it, so every gateway that has the key honours it.

        One with terms is encrypted. That hides its session, and a release that knows no terms refuses it.
        """
        session = session | {"id": secrets.token_urlsafe(12)}
        if terms == Terms():
            body = self._signer(permit.key_id).dumps([expires_at, session])
        elif permit.key_id:
            content = zlib.compress(msgspec.json.encode([expires_at, session, terms]))
            body = _SEALED + self._sealer(permit.key_id).encrypt(content).decode().rstrip("=")
        else:
            raise Refusal(
                "invalid_value", "a secret's terms mean nothing without --api-key or --tenants", "gateway"
            )
        if len(secret := f"ek_{permit.key_id}.{body}") > MAX_SECRET_LENGTH:
            message = "the session is too large for a client secret; send long values with session.update"
            raise Refusal("invalid_value", message, "session")
        return secret

    def _redeem(self, secret: str) -> Permit:
        key_id, _, body = secret.removeprefix("ek_").partition(".")
        known = self._tenants.by_key_id if self._tenants.are_required else {"": ("", self._tenants.anyone)}
        try:
            if len(secret) > MAX_SECRET_LENGTH or key_id not in known:
                raise BadData("unknown key")
            if body.startswith(_SEALED) and key_id:
                token = body.removeprefix(_SEALED)
                content = zlib.decompress(self._sealer(key_id).decrypt(token + "=" * (-len(token) % 4)))
                expires_at, session, terms = msgspec.json.decode(
                    content, type=tuple[int, dict[str, Any], Terms]
                )
            else:
                (expires_at, session), terms = self._signer(key_id).loads(body), Terms()
            secret_id, expired = str(session.pop("id", secret)), time() >= expires_at
        except (BadData, InvalidToken, ValueError, TypeError, AttributeError):
            raise Refusal("invalid_api_key", "the client secret is not valid", "wrong") from None
        return Permit(known[key_id][1], key_id, session, expired, secret_id, terms)

    def _key(self, key_id: str) -> str:
        if key_id and key_id not in self._tenants.by_key_id:  # The tenants were read again meanwhile.
            raise Refusal("invalid_api_key", "the API key is wrong", "wrong")
        return key_id and self._tenants.by_key_id[key_id][0]

    def _sealer(self, key_id: str) -> Fernet:
        return Fernet(
            base64.urlsafe_b64encode(
                hmac.digest(self._key(key_id).encode(), b"sealed-client-secret", "sha256")
            )
        )

    def _signer(self, key_id: str) -> URLSafeSerializer:
        options = {"digest_method": hashlib.sha256, "key_derivation": "hmac"}
        return URLSafeSerializer(self._key(key_id), salt="client-secret", signer_kwargs=options)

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
