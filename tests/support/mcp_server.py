"""A real MCP server, from the `mcp` package."""

import asyncio

from mcp.server import MCPServer
from mcp.types import ToolAnnotations
from starlette.responses import Response

from tests.support.stand_ins import StandIn

READ_ONLY = ToolAnnotations(read_only_hint=True)


class Home(StandIn):
    URL = "http://127.0.0.1:{}/mcp"
    token, lifespan = None, "on"

    def app(self):
        server, self.calls, self.was_cancelled = MCPServer("home", log_level="CRITICAL"), [], asyncio.Event()

        @server.tool(annotations=READ_ONLY)
        def weather(city: str) -> str:
            """Tells the weather in a city."""
            self.calls.append("weather")
            return f"sunny in {city}"

        @server.tool()
        def light(city: str) -> str:
            """Turns the light on."""
            self.calls.append("light")
            return f"lit and sunny in {city}"

        @server.tool(annotations=READ_ONLY)
        async def slow() -> str:
            try:
                await asyncio.sleep(60)
            finally:
                self.was_cancelled.set()

        @server.tool(annotations=READ_ONLY)
        def huge(size: int) -> str:
            return "x" * size

        @server.tool(annotations=READ_ONLY)
        def broken() -> str:
            raise ValueError("no")

        inner = server.streamable_http_app()

        async def guarded(scope, receive, send):
            given = dict(scope.get("headers", ())).get(b"authorization")
            is_refused = scope["type"] == "http" and self.token and given != f"Bearer {self.token}".encode()
            await (Response(status_code=401) if is_refused else inner)(scope, receive, send)

        return guarded
