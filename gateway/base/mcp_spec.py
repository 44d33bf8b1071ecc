"""The value of `--mcp`."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal
from urllib.parse import parse_qsl, urlencode, urlsplit

import msgspec

from gateway.base.errors import UserError

_OPTIONS = ("approval", "trust", "timeout", "token_env", "header_env")


class _Options(msgspec.Struct):
    approval: Literal["writes", "always", "never"] = "writes"
    trust: str = ""
    timeout: Annotated[float, msgspec.Meta(gt=0, le=3600)] = 30
    token_env: str = ""
    header_env: str = ""


@dataclass(frozen=True)
class McpServer:
    name: str
    url: str = field(repr=False)
    headers: dict[str, str] = field(repr=False)
    approval: str
    trusted: frozenset[str]  # Tools that need no approval.
    timeout_s: float

    def needs_approval(self, tool: str, is_read_only: bool) -> bool:
        return tool not in self.trusted and (
            self.approval == "always" or (self.approval == "writes" and not is_read_only)
        )


def parse_servers(texts: Sequence[str]) -> dict[str, McpServer]:
    servers = {server.name: server for server in map(_server, texts)}
    if len(servers) < len(texts):
        raise UserError("--mcp: two servers have the same name")
    return servers


def _server(text: str) -> McpServer:
    name, _, url = text.partition("=")
    if not re.fullmatch(r"(?!.*__)[A-Za-z][A-Za-z0-9_-]{0,23}(?<!_)", name) or not re.match(
        r"https?://[^/\s]", url
    ):
        raise UserError(
            "--mcp takes NAME=URL, with a name of up to 24 letters and digits, and an http or https URL"
        )
    try:
        parts = urlsplit(url)
        query = parse_qsl(parts.query, keep_blank_values=True)
        options = msgspec.convert(
            {key: value for key, value in query if key in _OPTIONS}, _Options, strict=False
        )
    except ValueError as error:
        raise UserError(f"--mcp {name}: {error}".replace("$.", "?")) from error
    if "@" in parts.netloc:
        raise UserError(
            f"--mcp {name}: anyone can read a command line, so give ?token_env=VARIABLE in place of a key"
        )
    headers = {"Authorization": f"Bearer {_variable(name, options.token_env)}"} if options.token_env else {}
    for header, _, variable in (each.partition(":") for each in options.header_env.split(",") if each):
        headers[header] = _variable(name, variable)
    url = parts._replace(query=urlencode([pair for pair in query if pair[0] not in _OPTIONS])).geturl()
    return McpServer(
        name, url, headers, options.approval, frozenset(options.trust.split(",")), options.timeout
    )


def _variable(server: str, name: str) -> str:
    if not re.fullmatch(r"[ -~]+", value := os.environ.get(name, "").strip()):
        raise UserError(f"--mcp {server}: the variable {name!r} is not set, or is not one line of ASCII")
    return value
