"""The gateway's certificate."""

import ssl
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

import trustme

from gateway.base.errors import UserError
from gateway.base.network import own_addresses


class Certificate(NamedTuple):
    chain: Path
    key: Path | None = None


def choose_certificate(
    chain: Path | None, key: Path | None, self_signed_in: Path | None, host: str
) -> Certificate | None:
    if (chain and self_signed_in) or (key and not chain):
        raise UserError("give --tls-cert, with --tls-key if the key is apart, or else --self-signed")
    if self_signed_in:
        chain, expiry = self_signed_in / "certificate.pem", datetime.now(UTC) + timedelta(days=90)
        made = trustme.CA().issue_cert("localhost", *own_addresses(host), not_after=expiry)
        made.private_key_and_cert_chain_pem.write_to_path(str(chain))
    if not chain:
        return None
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(chain, key, password="")
    except OSError as error:
        cause = "they must be PEM files that match" if isinstance(error, ssl.SSLError) else error.strerror
        raise UserError(f"cannot use --tls-cert {chain} and its key: {cause}") from error
    return Certificate(chain, key)
