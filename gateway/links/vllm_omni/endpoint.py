"""Finds out which plugin a vLLM-Omni server has. No route names it, but a session's capabilities show it."""

import asyncio
from contextlib import suppress
from typing import Literal

import httpx
import msgspec
from msgspec.structs import replace
from websockets.exceptions import ConnectionClosed

from duplex.contract import Capabilities, Feature
from gateway.links.base import LinkError
from gateway.links.vllm_omni import wire
from gateway.links.vllm_omni.frames import NemotronLink, PersonaPlexLink
from gateway.links.vllm_omni.minicpm import MiniCpmPluginLink
from gateway.links.vllm_omni.turn_based import QwenLink, WatcherLink
from gateway.links.websocket import upstream
from gateway.links.websocket.connection import link_errors, open_socket, say_farewell
from gateway.links.websocket.upstream import UpstreamEndpoint, UpstreamLink
from gateway.prompts import personaplex
from gateway.prompts.minicpm import MINICPM_CONTEXT_TOKENS, MINICPM_WINDOW_TOKENS
from gateway.protocols import chat_completions
from gateway.protocols.server_events import ServerCapabilities, ServerEvent, decode_event

# The server drops old units before it takes a new one, so the context must also hold that unit's speech.
WINDOW_MARGIN_TOKENS = 256
# For PersonaPlex's voice and Nemotron's tools, which the gateway does not count.
PROMPT_MARGIN_STEPS = 256

# Each is also a word in the name of its checkpoint.
Plugin = Literal["minicpm", "personaplex", "nemotron", "qwen3", "joyai", "aura"]
_SPEAKERS = frozenset({"vivian", "serena", "uncle_fu", "dylan", "eric", "ryan", "aiden", "ono_anna", "sohee"})
_TURNS = Capabilities(duplex=False, short_units=True)
_WATCHER = replace(_TURNS, composites=False, voices=_SPEAKERS, history_characters=6000)
_WRITES: set[Feature] = {"instructions", "temperature", "max_output_tokens", "text_input"}
_PLUGINS: dict[Plugin, tuple[type[UpstreamLink], Capabilities]] = {
    "personaplex": (PersonaPlexLink, personaplex.MODEL),
    "nemotron": (
        NemotronLink,
        replace(personaplex.PROMPTED_MODEL, features=frozenset({"instructions", "tools"})),
    ),
    "qwen3": (QwenLink, replace(_TURNS, features=frozenset({*_WRITES, "image_input", "tools"}))),
    "joyai": (WatcherLink, replace(_WATCHER, features=frozenset({*_WRITES, "voice"}))),
    "aura": (WatcherLink, replace(_WATCHER, features=frozenset({"instructions", "voice"}))),
}


class VllmOmniEndpoint(UpstreamEndpoint):
    @property
    def socket_url(self) -> str:
        # Without autostart=0 the server opens a default session, which MiniCPM-o refuses.
        return self.url_with("/v1/realtime", duplex="1", autostart="0")

    async def identify(self, health: httpx.Response) -> Capabilities:
        served = None
        with suppress(ValueError):  # A proxy may not pass the list on.
            served = self.choose_model(chat_completions.models(await self.get(self.http_url("/v1/models"))))
        names, reported = (
            f"{served.id} {served.root}".lower() if served else "",
            served.max_model_len if served else None,
        )
        is_gateway = health.url.path == "/readyz"
        plugin = "minicpm" if "minicpm" in names or is_gateway else await self._ask_for_plugin(names)
        if plugin == "minicpm":
            self.link_type, model = MiniCpmPluginLink, self._minicpm(reported, is_certain="minicpm" in names)
        else:
            self.link_type, model = _PLUGINS[plugin]
            if model.duplex:
                context = self.context_size(reported, 3000 if plugin == "personaplex" else 8192)
                model = replace(model, context_tokens=context - PROMPT_MARGIN_STEPS)
        return replace(model, name=served.id if served else "vllm-omni")

    def _minicpm(self, reported: int | None, is_certain: bool) -> Capabilities:
        context, wanted = self.context_size(reported, MINICPM_CONTEXT_TOKENS), self.overrides.window
        window = min(
            MINICPM_WINDOW_TOKENS * is_certain if wanted is None else wanted, context - WINDOW_MARGIN_TOKENS
        )
        features: set[Feature] = {"instructions", "reference_audio", "speed", "temperature"}
        if not is_certain:  # MiniCPM-o ignores the voice, and would apply the token limit to each unit.
            features |= {"voice", "max_output_tokens"}
        return Capabilities(
            context_tokens=window or context, sliding_window=bool(window), features=frozenset(features)
        )

    async def _ask_for_plugin(self, names: str) -> Plugin:
        """A session takes a slot. If none is free, the checkpoint's name has to do."""
        named = next((plugin for plugin in _PLUGINS if plugin in names), None)
        for auto_response in (True, False):  # Nemotron needs it, and Qwen and JoyAI refuse it.
            event = await self._try_session(auto_response)
            if event is None or event.problem.code == "ref_audio_required":
                break
            if event.type == "session.created":
                return _plugin_with(event.session.capabilities)
            if event.problem.code in wire.BUSY:
                if named:
                    return named
                raise LinkError(self.name, "it has no free slot in which to show which model it has")
        return named or "minicpm"  # A call will then say what is wrong.

    async def _try_session(self, auto_response: bool) -> ServerEvent | None:
        opening = wire.session_update({"auto_response": auto_response}, model=self.served_model)
        async with open_socket(self, self.socket_url) as socket:
            with link_errors(self), suppress(ValueError, ConnectionClosed, TimeoutError):
                async with asyncio.timeout(upstream.OPEN_TIMEOUT_S):
                    await socket.send(msgspec.json.encode(opening), text=True)
                    while (event := decode_event(await socket.recv())).type not in (
                        "session.created",
                        "error",
                    ):
                        pass
                await say_farewell(socket, '{"type":"session.close"}')
                return event
        return None


def _plugin_with(found: ServerCapabilities) -> Plugin:
    if found.implementation_level == "turn_based_duplex" and found.required_input_modalities is not None:
        return (
            "qwen3"
            if "audio" in found.required_input_modalities
            else "aura"
            if found.required_input_modalities
            else "joyai"
        )
    if found.chunk_period_ms == 80:
        return "nemotron" if found.supports_client_commit else "personaplex"
    return "minicpm"
