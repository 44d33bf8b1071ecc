"""Carries out a call's requests to MCP servers, within what its tenant may use."""

import asyncio
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from duplex import effects as fx
from duplex import events as ev
from duplex.config import McpChoice
from duplex.errors import CallError
from gateway.base.mcp_spec import McpServer
from gateway.base.tenants import Tenant


class McpRequests:
    def __init__(self, servers: Mapping[str, McpServer], tenant: Tenant, tokens: dict[str, str]) -> None:
        """`tokens` has the client's own, by the server's name, and is saved with the call."""
        self._servers = {name: server for name, server in servers.items() if tenant.may_use(name)}
        self._tenant, self._tokens = tenant, tokens
        self._requests: asyncio.Queue[fx.ListTools | fx.RunTool] = asyncio.Queue()
        self._running: dict[str, asyncio.Task[None]] = {}  # By a tool call's id, or a server's name.

    def checked(self, change: ev.Configure) -> ev.Configure:
        """With only the servers that are listed, and with no address or token left in it."""
        if not change.mcp:
            return change
        kept: dict[str, McpChoice] = {}
        left_out = list(change.left_out)
        for choice in change.mcp:
            found = (
                e
                for e in self._servers.values()
                if (e.url.rstrip("/") == choice.url.rstrip("/") if choice.url else e.name == choice.label)
            )
            if not (server := next(found, None)) or server.name in kept:
                listed = ", ".join(self._servers) or "none"
                message = f"the MCP server {choice.label!r} is named twice, or is not among: {listed}"
                left_out.append(fx.Unsupported("mcp", message, is_error=True))
                continue
            kept[server.name] = replace(choice, server=server.name, url=None, token=None)
            if choice.token and server.headers:
                left_out.append(
                    fx.Unsupported("authorization", f"the gateway has its own key for {choice.label!r}")
                )
            elif choice.token:
                self._tokens[server.name] = choice.token
        return replace(change, mcp=tuple(kept.values()), left_out=tuple(left_out))

    def send(self, request: fx.ListTools | fx.RunTool) -> None:
        self._requests.put_nowait(request)

    def cancel(self, *keys: str) -> None:
        for task in filter(None, (self._running.pop(key, None) for key in keys)):
            task.cancel()

    async def run(self, on_event: Callable[[ev.Event], None]) -> None:
        async with asyncio.TaskGroup() as tasks:
            while request := await self._requests.get():
                key = request.call_id if isinstance(request, fx.RunTool) else request.server
                self.cancel(key)
                self._running[key] = tasks.create_task(self._carry_out(key, request, on_event))

    async def _carry_out(
        self, key: str, request: fx.ListTools | fx.RunTool, on_event: Callable[[ev.Event], None]
    ) -> None:
        from gateway.mcp import client  # It is an extra, which the gateway has imported at its start.

        name = request.server
        event: ev.Event
        try:
            if not (server := self._servers.get(name)):  # The call has come from another gateway.
                raise CallError("mcp_failed", "this gateway does not list the server")
            if isinstance(request, fx.RunTool):
                output = await client.call_tool(
                    server, self._tokens.get(name), request.name, request.arguments
                )
                event = ev.ToolRan(request.call_id, output)
            else:
                tools = await client.list_tools(server, self._tokens.get(name))
                event = ev.ToolsListed(
                    name, tuple(e for e in tools if self._tenant.may_use(name, e.tool.name))
                )
        except CallError as failure:
            is_call = isinstance(request, fx.RunTool)
            event = (
                ev.ToolRan(key, failure.message, True)
                if is_call
                else ev.ToolsListed(name, (), failure.message)
            )
        self._running.pop(key, None)
        on_event(event)
