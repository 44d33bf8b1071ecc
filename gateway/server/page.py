"""Serves the browser page."""

from pathlib import Path

from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.staticfiles import StaticFiles
from starlette.types import Scope

from gateway.base.http import path_not_found

# A wheel carries the page inside this package; a checkout has it beside it.
_PACKAGED = Path(__file__).parents[1] / "web"
_POLICY = (
    "default-src 'self'; img-src 'self' data:; media-src 'self' blob:; "
    "connect-src 'self' ws: wss:; frame-ancestors 'self'"
)


class Page(StaticFiles):
    def __init__(self) -> None:
        super().__init__(
            directory=_PACKAGED if _PACKAGED.exists() else _PACKAGED.parent.with_name("web"), html=True
        )

    async def get_response(self, path: str, scope: Scope) -> Response:
        try:
            response = await super().get_response(path, scope)
        except HTTPException as error:
            raise path_not_found(scope["path"]) from error
        if path.endswith(".d.ts"):  # By its ending it would be a video.
            response.headers["Content-Type"] = "application/typescript"
        elif path == "client.js":
            response.headers["X-TypeScript-Types"] = "./client.d.ts"
        # These files are public. A refused site that can load them can tell its user why it is refused.
        response.headers["Access-Control-Allow-Origin"] = "*"
        response.headers.update({"Content-Security-Policy": _POLICY, "Cache-Control": "no-cache"})
        return response
