"""Request bodies with a bound, and refusals as HTTP responses."""

import asyncio

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response

from duplex.effects import Problem
from duplex.errors import Refusal
from gateway.dialects.base import error_fields

BODY_TIMEOUT_S = 10

_STATUSES = {
    "invalid_api_key": 401,
    "origin_not_allowed": 403,
    "call_not_found": 404,
    "model_not_found": 404,
    "request_timeout": 408,
    "body_too_large": 413,
    "unsupported_media_type": 415,
    "queue_full": 429,
    "too_many_calls": 429,
    "internal_error": 500,
    "no_free_port": 503,
    "worker_busy": 503,
    "server_draining": 503,
    "store_unavailable": 503,
}


def refusal_response(refusal: Refusal) -> Response:
    status = _STATUSES.get(refusal.code, 400)
    problem = Problem(refusal.code, refusal.message, refusal.param, ours=status >= 500)
    return JSONResponse({"error": error_fields(problem)}, status)


async def read_body(request: Request, most_bytes: int) -> bytes:
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_TIMEOUT_S):
            async for chunk in request.stream():
                body += chunk
                if len(body) > most_bytes:
                    raise Refusal("body_too_large", f"the body may hold at most {most_bytes} bytes")
    except (TimeoutError, ClientDisconnect):
        raise Refusal("request_timeout", f"the body did not arrive in {BODY_TIMEOUT_S} s") from None
    return bytes(body)
