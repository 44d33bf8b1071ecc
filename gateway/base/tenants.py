"""Who may call: the tenants of the `--tenants` file, and one nameless tenant for each `--api-key`."""

import hashlib
import logging
import re
import tomllib
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from gateway.base.errors import UserError
from gateway.base.settings import Settings

log = logging.getLogger(__name__)

HIGHEST_PRIORITY = 100
_WEBHOOK_SECRET = r"^whsec_([A-Za-z0-9+/]{4})+([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"


class _Entry(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    keys: Annotated[tuple[Annotated[str, Meta(min_length=1)], ...], Meta(min_length=1)]
    calls: Annotated[int, Meta(ge=1, le=10**9)] | None = None
    priority: Annotated[int, Meta(ge=-HIGHEST_PRIORITY, le=HIGHEST_PRIORITY)] = 0
    max_duration_s: Annotated[float, Meta(ge=1, le=1e9)] | None = None
    webhook_url: str | None = None
    webhook_secret: str | None = None
    mcp: tuple[str, ...] | None = None  # Each is SERVER or SERVER.TOOL. None allows all.
    record: bool | None = None

    def __post_init__(self) -> None:
        if self.webhook_url is not None and not re.fullmatch(r"https?://[^\s/]+\S*", self.webhook_url):
            raise ValueError("webhook_url must start with http:// or https://")
        if self.webhook_url and not re.match(_WEBHOOK_SECRET, self.webhook_secret or ""):
            raise ValueError("webhook_url needs a webhook_secret, which is whsec_ and then base64")


class Tenant(_Entry, frozen=True, kw_only=True):
    id: str = ""  # What owns its calls, here and in the store.
    name: str = ""

    def may_use(self, server: str, tool: str | None = None) -> bool:
        """With no `tool`: whether it may use any of that server's."""
        entries = (entry.partition(".") for entry in self.mcp or ())
        return self.mcp is None or any(
            name == server and (not its or tool in (None, its)) for name, _, its in entries
        )

    def __repr__(self) -> str:
        return f"Tenant({self.id!r})"


# Every caller of a gateway that has no keys.
ANYONE = Tenant(keys=())


def id_of_key(key: str) -> str:
    """It names a key without revealing it."""
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()[:12]


class Tenants:
    def __init__(self, settings: Settings) -> None:
        self.are_required = bool(settings.api_keys or settings.tenants)
        self.anyone = msgspec.structs.replace(ANYONE, calls=settings.calls_per_key)
        self._settings = settings
        self._load()

    def reload(self) -> bool:
        """It may run on a thread, beside the calls."""
        if not self._settings.tenants:
            if not self._settings.workers_file:
                log.info("there is no --tenants file to read again")
            return False
        try:
            self._load()
        except UserError as error:
            log.error("%s; the tenants stay as they were", error)
            return False
        log.info("read the tenants again")
        return True

    def with_id(self, tenant_id: str) -> Tenant | None:
        if not self.are_required:
            return None if tenant_id else self.anyone
        return self._by_id.get(tenant_id)

    def _load(self) -> None:
        settings, text = self._settings, ""
        tenants = [
            Tenant(keys=(key,), id=id_of_key(key), calls=settings.calls_per_key)
            for key in set(settings.api_keys)
        ]
        if settings.tenants:
            text, named = _read(settings.tenants)
            tenants += named
        servers = {text.partition("=")[0] for text in settings.mcp}
        for tenant in tenants:
            if unknown := {entry.partition(".")[0] for entry in tenant.mcp or ()} - servers:
                raise UserError(
                    f"--tenants {settings.tenants}: tenants.{tenant.name}: no --mcp is named {min(unknown)!r}"
                )
            if tenant.record and not settings.record:
                raise UserError(f"--tenants {settings.tenants}: tenants.{tenant.name}: record needs --record")
        known: dict[str, tuple[str, Tenant]] = {}
        for key, tenant in ((key, each) for each in tenants for key in each.keys):
            if (other := known.setdefault(id_of_key(key), (key, tenant))[1]) is not tenant:
                whose = f"tenants.{other.name}" if other.name else "--api-key"
                raise UserError(f"--tenants {settings.tenants}: tenants.{tenant.name} has a key of {whose}")
        self.have_webhooks = any(tenant.webhook_url for tenant in tenants)
        self.by_key_id, self._by_id, self.text = known, {tenant.id: tenant for tenant in tenants}, text


def _read(path: Path) -> tuple[str, list[Tenant]]:
    where, tenants = "", []
    try:
        found = tomllib.loads(text := path.read_text("utf-8-sig"))
        if found.keys() != {"tenants"} or not isinstance(found["tenants"], dict):
            raise ValueError(
                f"it must hold only [tenants.NAME] tables, and has {', '.join(found) or 'nothing'}"
            )
        for name, fields in found["tenants"].items():
            where = f"tenants.{name}: "
            if not re.fullmatch(r"[\w.-]{1,64}", name):
                raise ValueError("a name has up to 64 letters, digits, dots, dashes and underscores")
            entry = msgspec.structs.asdict(msgspec.convert(fields, _Entry))
            tenants.append(Tenant(**entry, id=f"tenant:{name}", name=name))
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or str(error).replace("$.", "")
        raise UserError(f"--tenants {path}: {where}{cause}") from None
    return text, tenants
