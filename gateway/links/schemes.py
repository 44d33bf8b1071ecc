"""Which link a worker's URL asks for."""

from urllib.parse import urlsplit

from gateway.base.errors import UserError
from gateway.base.worker_spec import shown
from gateway.links.base import LinkOptions, WorkerEndpoint
from gateway.links.chat import ChatEndpoint
from gateway.links.minicpm import MiniCpmEndpoint
from gateway.links.moshi import MoshiEndpoint
from gateway.links.native import CHILD_SCHEME, NativeEndpoint
from gateway.links.realtime.endpoint import RealtimeEndpoint
from gateway.links.sglang_omni import SglangEndpoint
from gateway.links.vllm_omni.endpoint import VllmOmniEndpoint

# Each also has its TLS form, with an "s" at the end.
SCHEMES: dict[str, type[WorkerEndpoint]] = {
    "ws": NativeEndpoint,
    "vllm-omni+ws": VllmOmniEndpoint,
    "sglang-omni+ws": SglangEndpoint,
    "moshi+ws": MoshiEndpoint,
    "realtime+ws": RealtimeEndpoint,
    "minicpm+ws": MiniCpmEndpoint,
    "chat+http": ChatEndpoint,
}


def make_endpoint(url: str, options: LinkOptions) -> WorkerEndpoint:
    if url.startswith(CHILD_SCHEME):
        return NativeEndpoint(url, options)
    parts = urlsplit(url)
    kind = SCHEMES.get(parts.scheme) or (parts.scheme.endswith("s") and SCHEMES.get(parts.scheme[:-1]))
    if not kind or not parts.hostname:
        raise UserError(f"--worker {shown(url)}: give SCHEME://host:port with one of {', '.join(SCHEMES)}")
    return kind(url, options)
