"""The gateway's certificate."""

import ssl
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

import trustme

from gateway.base.errors import UserError
from gateway.base.network import own_addresses

# The longest that Apple devices accept.
VALID_DAYS = 825


class Certificate(NamedTuple):
    chain: Path
    key: Path | None = None


def choose_certificate(
    chain: Path | None, key: Path | None, self_signed_in: Path | None, host: str
) -> Certificate | None:
    """A self-signed one is kept at `chain` and used again, or else lives in the folder `self_signed_in`."""
    if key and not chain:
        raise UserError("--tls-key needs --tls-cert")
    if self_signed_in:
        chain = chain or self_signed_in / "certificate.pem"
        key = key or chain.with_name(f"{chain.name}.key")
        if not chain.exists():
            _make_up(chain, key, host)
    if not chain:
        return None
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(chain, key, password="")
    except OSError as error:
        cause = "they must be PEM files that match" if isinstance(error, ssl.SSLError) else error.strerror
        raise UserError(f"cannot use --tls-cert {chain} and its key: {cause}") from error
    return Certificate(chain, key)


def _make_up(chain: Path, key: Path, host: str) -> None:
    """The authority's own key is thrown away, so trusting `chain` trusts this one certificate."""
    authority, expiry = trustme.CA(), datetime.now(UTC) + timedelta(days=VALID_DAYS)
    made = authority.issue_cert("localhost", *own_addresses(host), not_after=expiry)
    key.touch(0o600, exist_ok=False)
    key.write_bytes(made.private_key_pem.bytes())
    chain.write_bytes(made.cert_chain_pems[0].bytes() + authority.cert_pem.bytes())
