"""Which link a worker's URL asks for."""

from urllib.parse import urlsplit

from gateway.errors import UserError
from gateway.links.base import Backend
from gateway.links.native import NativeBackend
from gateway.pool.spec import shown

SCHEMES: dict[str, type[Backend]] = {
    "ws": NativeBackend,
    "wss": NativeBackend,
}


def make_backend(url: str, secret: str | None) -> Backend:
    if url.startswith("child://"):
        return NativeBackend(url)
    try:
        parts = urlsplit(url)
        complete = parts.hostname and parts.port != 0
    except ValueError as error:
        raise UserError(f"--worker: the URL is malformed: {error}") from error
    if parts.scheme not in SCHEMES or not complete:
        raise UserError(f"--worker {shown(url)}: give SCHEME://host:port with one of {', '.join(SCHEMES)}")
    return SCHEMES[parts.scheme](url, secret)
