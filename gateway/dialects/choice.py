"""The one place that names the dialects. One is chosen from the HTTP request, before any message."""

from typing import Any

from starlette.requests import HTTPConnection

from gateway.base.settings import DialectName
from gateway.dialects.base import Dialect
from gateway.dialects.gemini.dialect import Gemini
from gateway.dialects.gemini.tokens import TokenRequest
from gateway.dialects.live.dialect import Live, Sideband
from gateway.dialects.minicpm.dialect import MiniCpm
from gateway.dialects.openai.beta import OpenAIBeta
from gateway.dialects.openai.dialect import OpenAI
from gateway.dialects.vllm_omni.dialect import VllmOmni

DIALECTS: dict[DialectName, type[Dialect]] = {
    "openai": OpenAI,
    "openai-beta": OpenAIBeta,
    "openai-live": Live,
    "vllm-omni": VllmOmni,
    "minicpm": MiniCpm,
    "gemini": Gemini,
}
Resumable = OpenAI | OpenAIBeta | VllmOmni | Gemini

# The User-Agents of clients that raise on an event which OpenAI does not have.
STRICT_CLIENTS = ("Agents/Python",)
STANDARD_PREFIX = "/standard/v1"  # For strict clients that take a base URL and no query.
OPENAI_PREFIXES = ("/v1", "/openai/v1", "/openai", STANDARD_PREFIX)  # Azure has prefixes of its own.
OPENAI_SOCKETS = ("/realtime", "/duplex", "/live/sessions", "/live/sessions/{call_id}/attach")
GEMINI_SOCKETS = (
    "/ws/google.ai.generativelanguage.{version}.GenerativeService.BidiGenerateContent",
    "/ws/google.ai.generativelanguage.{version}.GenerativeService.BidiGenerateContentConstrained",
    "/ws/google.cloud.aiplatform.{version}.LlmBidiService/BidiGenerateContent",
)


def websocket_dialect(request: HTTPConnection, default: DialectName, call_id: str) -> Dialect:
    query, protocols = request.query_params, request.scope.get("subprotocols", ())
    name = default
    if _is_gemini(request):
        name = "gemini"
    elif _is_live(request):
        name = "openai-live"
    elif (
        query.get("duplex") in ("1", "true", "on")
        or request.url.path.endswith("/v1/duplex")
        or {"autostart", "resume"} & query.keys()
    ):
        name = "vllm-omni"
    elif query.get("mode") in ("video", "audio"):
        name = "minicpm"
    elif "realtime=v1" in request.headers.get("openai-beta", "") or "openai-beta.realtime-v1" in protocols:
        name = "openai-beta"
    elif "realtime" in protocols:
        name = "openai"
    return DIALECTS[name].for_request(call_id, _options(request))


def may_resume(request: HTTPConnection) -> bool:
    """Whether the socket may be the return to a call, which an expired secret still allows."""
    return _is_gemini(request) or bool({"resume", "resume_call"} & request.query_params.keys())


def webrtc_dialect(request: HTTPConnection, call_id: str) -> Dialect:
    return (Live if _is_live(request) else OpenAI).for_request(call_id, _options(request))


def side_channel_dialect(request: HTTPConnection, call_id: str) -> Dialect:
    return (Sideband if _is_live(request) else OpenAI).for_request(call_id, _options(request))


def check_session(session: dict[str, Any]) -> None:
    """Raises `CallError` if a client secret could not open a call with this session."""
    list(OpenAI("", {}).update(session))


def gemini_token_request(body: bytes) -> TokenRequest:
    return TokenRequest.parse(body)


def _is_gemini(request: HTTPConnection) -> bool:
    return "BidiGenerateContent" in request.url.path


def _is_live(request: HTTPConnection) -> bool:
    return "/live/sessions" in request.url.path


def _options(request: HTTPConnection) -> dict[str, str]:
    agent, query = request.headers.get("user-agent", ""), request.query_params
    is_strict = agent.startswith(STRICT_CLIENTS) or f"{STANDARD_PREFIX}/" in request.url.path
    known = {"extensions": "0" if is_strict else "1", "user_agent": agent}
    # A dialect's options go to another gateway when its call moves, so they must hold no key.
    asked = {name: value for name, value in query.items() if not name.endswith(("key", "token"))}
    return known | ({"model": query["deployment"]} if "deployment" in query else {}) | asked
