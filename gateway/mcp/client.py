"""Lists and calls a server's tools with the `mcp` package. Each request has a connection of its own."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import cache, partial
from typing import TypeVar

import httpx2
import msgspec
from mcp import Client, MCPError
from mcp.client.streamable_http import streamable_http_client
from mcp.types import TextContent

from duplex.contract import ListedTool, Tool
from duplex.errors import CallError
from duplex.events import MAX_TOOLS_BYTES
from gateway.base.errors import first_cause
from gateway.base.mcp_spec import McpServer
from gateway.protocols.openai import MAX_TOOLS

T = TypeVar("T")

MAX_RESPONSE_BYTES = 4 << 20
MAX_RESULT_CHARACTERS = 32_000  # A model could not read more, and nobody would listen to it.
_trusted_certificates = cache(httpx2.create_ssl_context)


async def list_tools(server: McpServer, token: str | None) -> tuple[ListedTool, ...]:
    async def pages(client: Client) -> list[ListedTool]:
        found: list[ListedTool] = []
        cursor = None
        while len(found) <= MAX_TOOLS and (cursor or not found):
            page = await client.list_tools(cursor=cursor)
            for tool in page.tools:
                is_read_only = bool(tool.annotations and tool.annotations.read_only_hint)
                described = Tool(tool.name, tool.description or "", tool.input_schema)
                found.append(
                    ListedTool(described, is_read_only, server.needs_approval(tool.name, is_read_only))
                )
            if not (cursor := page.next_cursor):
                break
        return found

    tools = await _request(server, token, pages)
    try:
        if len(tools) > MAX_TOOLS or len(msgspec.msgpack.encode(tools)) > MAX_TOOLS_BYTES:
            raise CallError(
                "mcp_failed", f"it has over {MAX_TOOLS} tools, or they take over {MAX_TOOLS_BYTES} bytes"
            )
    except OverflowError as error:
        raise CallError("mcp_failed", "a whole number in a tool's schema does not fit 64 bits") from error
    return tuple(tools)


async def call_tool(server: McpServer, token: str | None, name: str, arguments: str) -> str:
    try:
        given = msgspec.json.decode(arguments, type=dict[str, object])
    except (msgspec.DecodeError, RecursionError) as error:
        raise CallError("mcp_failed", "the arguments are not a JSON object") from error
    result = await _request(server, token, lambda client: client.call_tool(name, given))
    parts = [
        part.text if isinstance(part, TextContent) else f"({part.type} left out)" for part in result.content
    ]
    text = "\n".join(parts) or msgspec.json.encode(result.structured_content).decode()
    if len(text) > MAX_RESULT_CHARACTERS:
        raise CallError("mcp_failed", f"its result has over {MAX_RESULT_CHARACTERS} characters")
    if result.is_error:
        raise CallError("mcp_failed", text)
    return text


async def _request(server: McpServer, token: str | None, ask: Callable[[Client], Awaitable[T]]) -> T:
    """Raises `CallError` with a cause that holds no address and no secret."""
    headers = {"Accept-Encoding": "identity"} | ({"Authorization": f"Bearer {token}"} if token else {})
    causes: list[str] = []  # The package turns these into errors that say less.
    try:
        async with (
            asyncio.timeout(server.timeout_s),
            httpx2.AsyncClient(
                headers=headers | server.headers,
                timeout=None,
                verify=_trusted_certificates(),
                trust_env=False,
                event_hooks={"response": [partial(_watch, causes)]},
            ) as http,
            Client(
                streamable_http_client(server.url, http_client=http, max_sse_event_size=None),
                validate_tool_results=False,
            ) as client,
        ):
            return await ask(client)
    except Exception as error:  # The package raises whatever its transport and its parser do.
        cause = first_cause(error) if isinstance(error, ExceptionGroup) else error
        if isinstance(cause, TimeoutError):
            causes.append(f"the server gave no answer in {server.timeout_s:g} s")
        elif isinstance(cause, MCPError):
            causes.append(f"the server said: {cause.message[:300]}")
        causes.append(f"the server cannot be reached or understood ({type(cause).__name__})")
        raise CallError("mcp_failed", causes[0]) from None


async def _watch(causes: list[str], response: httpx2.Response) -> None:
    if response.status_code in (401, 403):
        causes.append(f"the server refused the token (HTTP {response.status_code})")
    assert isinstance(response.stream, httpx2.AsyncByteStream)
    response.stream = _Bounded(response.stream, causes)


class _Bounded(httpx2.AsyncByteStream):
    def __init__(self, stream: httpx2.AsyncByteStream, causes: list[str]) -> None:
        self._stream, self._causes = stream, causes

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for data in self._stream:
            if (size := size + len(data)) > MAX_RESPONSE_BYTES:
                self._causes.append(f"the server sent over {MAX_RESPONSE_BYTES} bytes")
                raise httpx2.ReadError(self._causes[-1])
            yield data

    async def aclose(self) -> None:
        await self._stream.aclose()
