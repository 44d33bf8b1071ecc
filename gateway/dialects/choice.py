"""Chooses a client's dialect from its request, because dialects differ in who speaks first."""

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


def choose_dialect(request: HTTPConnection, default: DialectName, call_id: str) -> Dialect:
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
