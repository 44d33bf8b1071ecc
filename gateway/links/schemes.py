"""Which link a worker's URL asks for."""

from urllib.parse import urlsplit

from gateway.base.errors import UserError
from gateway.base.worker_spec import shown
from gateway.links.base import Backend, LinkOptions
from gateway.links.chat import ChatBackend
from gateway.links.minicpm import MiniCpmBackend
from gateway.links.moshi import MoshiBackend
from gateway.links.native import CHILD_SCHEME, NativeBackend
from gateway.links.realtime.endpoint import RealtimeBackend
from gateway.links.sglang_omni import SglangBackend
from gateway.links.vllm_omni.endpoint import VllmOmniBackend

# Each also has its TLS form, with an "s" at the end.
SCHEMES: dict[str, type[Backend]] = {
    "ws": NativeBackend,
    "vllm-omni+ws": VllmOmniBackend,
    "sglang-omni+ws": SglangBackend,
    "moshi+ws": MoshiBackend,
    "realtime+ws": RealtimeBackend,
    "minicpm+ws": MiniCpmBackend,
    "chat+http": ChatBackend,
}


def make_backend(url: str, options: LinkOptions) -> Backend:
    if url.startswith(CHILD_SCHEME):
        return NativeBackend(url, options)
    parts = urlsplit(url)
    kind = SCHEMES.get(parts.scheme) or (parts.scheme.endswith("s") and SCHEMES.get(parts.scheme[:-1]))
    if not kind or not parts.hostname:
        raise UserError(f"--worker {shown(url)}: give SCHEME://host:port with one of {', '.join(SCHEMES)}")
    return kind(url, options)
