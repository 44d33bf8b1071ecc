"""The one place that names the dialects. The request chooses, because dialects differ in who speaks first."""

from typing import Any

from starlette.requests import HTTPConnection

from gateway.base.settings import DialectName
from gateway.dialects.base import Dialect
from gateway.dialects.minicpm.dialect import MiniCpm
from gateway.dialects.openai.beta import OpenAIBeta
from gateway.dialects.openai.dialect import OpenAI
from gateway.dialects.vllm_omni.dialect import VllmOmni

DIALECTS: dict[DialectName, type[Dialect]] = {
    "openai": OpenAI,
    "openai-beta": OpenAIBeta,
    "vllm-omni": VllmOmni,
    "minicpm": MiniCpm,
}


WEBSOCKET_PATHS = ("/v1/realtime", "/v1/duplex")


def websocket_dialect(request: HTTPConnection, default: DialectName, call_id: str) -> Dialect:
    query, protocols = request.query_params, request.scope.get("subprotocols", ())
    name = default
    if (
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
    return DIALECTS[name](call_id, query)


def webrtc_dialect(request: HTTPConnection, call_id: str) -> Dialect:
    return OpenAI(call_id, request.query_params)


def check_session(session: dict[str, Any]) -> None:
    """Raises `Refusal` if a client secret could not open a call with this session."""
    list(OpenAI("", {}).update(session))
