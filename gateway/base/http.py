"""Request bodies with a bound, and refusals as HTTP responses."""

import asyncio

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response

from duplex.effects import Problem
from duplex.errors import CallError
from gateway.base.reasons import http_status
from gateway.protocols.openai import error_fields

BODY_TIMEOUT_S = 10


def refusal_response(refusal: CallError) -> Response:
    status = http_status(refusal.code)
    problem = Problem(refusal.code, refusal.message, refusal.param, ours=status >= 500)
    # A refused page may read why, and nothing else.
    headers = {"Access-Control-Allow-Origin": "*"} if refusal.code == "origin_not_allowed" else None
    return JSONResponse({"error": error_fields(problem)}, status, headers)


def path_not_found(path: str) -> CallError:
    return CallError(
        "path_not_found",
        f"this gateway does not serve {path[:200]!r}. Calls are at /v1/realtime and /v1/live/sessions and "
        "Gemini's BidiGenerateContent paths over WebSocket, and at POST /v1/realtime/calls and "
        "POST /v1/live/sessions over WebRTC. It has no SIP, and no stored sessions to fork or fetch",
    )


async def read_body(request: Request, most_bytes: int) -> bytes:
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_TIMEOUT_S):
            async for chunk in request.stream():
                body += chunk
                if len(body) > most_bytes:
                    raise CallError("body_too_large", f"the body may hold at most {most_bytes} bytes")
    except (TimeoutError, ClientDisconnect):
        raise CallError("request_timeout", f"the body did not arrive in {BODY_TIMEOUT_S} s") from None
    return bytes(body)
