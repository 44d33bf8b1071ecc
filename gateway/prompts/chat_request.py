"""Builds a chat request, and builds it again when the server refuses it.

Servers differ, and none says beforehand what it takes. So after a refusal the request is sent again without
whatever the refusal names. If that works, the same call leaves it out from then on. No other call does,
because the fault may lie with what this caller sent.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec.structs import replace

from duplex import Persona, Turn
from duplex.contract import CHARACTERS_PER_TOKEN, TOOL_MODES
from duplex.errors import CallError
from duplex.history import fitting
from duplex.timeline import RATE
from gateway.prompts import chat_history
from gateway.prompts.chat_history import Message, text_part
from gateway.prompts.minicpm import plain_word
from gateway.prompts.turn_images import COMPOSITE_NOTE
from gateway.protocols.chat_completions import HttpError
from gateway.protocols.inline import data_url

ASSUMED_CONTEXT_TOKENS = 32_768
PROMPT_SHARE = 0.75  # The rest of the context is for the reply.
# Qwen2.5-Omni's figures, which are higher than Qwen3-Omni's.
TOKENS_PER_S, TOKENS_PER_IMAGE = 25, 256
USUAL_VOICE = "alloy"
_NO_THINKING = {"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": False}}
_TOO_LONG = r"context (length|size|window)|maximum context|too many tokens|too long"
# By name, how a refusal of each thing reads. The first that fits is tried first.
_SIGNS = {
    "max_tokens": r"max_completion_tokens",
    "thinking": r"reasoning_effort|chat_template_kwargs|think",
    "several images": r"at most \d+ image|(only|more than) one image",
    "images": r"image|vision|multimodal",
    "audio_url": r"audio_url|content\S*type|invalid message format",
    "plain voice": r"audio\.voice|(unknown|unrecognized) .{0,40}voice",
    "voice": r"speaker|voice",
    "tools": r"\btool",
}
_WARNINGS = {
    "tools": "The model server refuses the tools, so the model goes on without them.",
    "images": "The model takes no images, so it gets none.",
    "several images": "The model takes one image at a time, so it gets only the newest.",
    "voice": "The model server does not have that voice, so it uses its own.",
    "length": "The conversation has outgrown the model's context, so its oldest turns are left out.",
}


@dataclass(frozen=True)
class ChatServer:
    """What the gateway's own probe has found."""

    model: str = ""
    context_tokens: int = ASSUMED_CONTEXT_TOKENS
    refused: frozenset[str] = frozenset()

    @property
    def history_characters(self) -> int:
        """Half of the context, which leaves room for instructions, tools, images and the reply."""
        return self.context_tokens * CHARACTERS_PER_TOKEN // 2


@dataclass
class Chat:
    """One call's use of a server, and what that call has been refused."""

    server: ChatServer
    # By name, the tools or the voice that were refused, and None for anything else.
    refused: dict[str, object] = field(default_factory=dict)
    most_tokens: float = float("inf")  # By our own estimate, the longest prompt that was taken.


class ChatRequest:
    """Send `body()` until it is taken or `adapt` raises. Then call `was_taken`."""

    def __init__(
        self,
        chat: Chat,
        turns: Sequence[Turn],
        persona: Persona,
        clips: Mapping[str, bytes] | None = None,
        speaks: bool | None = None,
        thinks: bool = True,
    ) -> None:
        """`clips` has WAV files by their turns' ids. `speaks` is for a server that can."""
        self._chat = chat
        self._turns, self._persona, self._clips = turns, persona, clips or {}
        self._speaks, self._thinks = speaks, thinks
        self._values = {"tools": persona.tools, "voice": persona.voice}
        again = (name for name, value in chat.refused.copy().items() if value == self._values.get(name))
        self.refused = {*chat.server.refused, *again}
        self._room = min(chat.most_tokens, PROMPT_SHARE * chat.server.context_tokens)
        self._server_has_failed = self._was_dropped = False

    def body(self) -> dict[str, Any]:
        persona, refused = self._persona, self.refused
        limit = "max_completion_tokens" if "max_tokens" in refused else "max_tokens"
        optional: dict[str, Any] = {"temperature": persona.temperature, limit: persona.max_output_tokens}
        if persona.tools and "tools" not in refused:
            optional["tools"] = [
                {"type": "function", "function": msgspec.to_builtins(t)} for t in persona.tools
            ]
            is_mode = persona.tool_choice in (None, *TOOL_MODES)
            named = {"type": "function", "function": {"name": persona.tool_choice}}
            optional["tool_choice"] = persona.tool_choice if is_mode else named
        if any(isinstance(value, str) for value in (persona.sampling or {}).values()):
            raise CallError("invalid_value", "every sampling setting must be a number")
        optional |= (persona.sampling or {}) | self._speech()
        return {
            "model": self._chat.server.model,
            "messages": chat_history.messages(self._fitting(), self._parts),
            "stream": True,
            "stream_options": {"include_usage": True},
            **{name: value for name, value in optional.items() if value is not None},
            **({} if self._thinks or "thinking" in refused else _NO_THINKING),
        }

    def adapt(self, refusal: HttpError) -> None:
        """Raises the refusal if neither another try nor leaving something out can help."""
        if refusal.status == 500 and not self._server_has_failed:
            # It may pass. llama.cpp also answers 500 to what its model lacks, and then does so again.
            self._server_has_failed = True
            return
        self._server_has_failed |= refusal.status >= 500
        sent, said = self.body(), refusal.message.partition(":")[2]
        if refusal.code == "upstream_refused" and re.search(_TOO_LONG, said, re.I):
            self._room = 0.7 * sum(map(self._tokens, self._fitting()))
        for name, sign in _SIGNS.items() if refusal.code == "upstream_refused" else ():
            if self.body() == sent and name not in self.refused and re.search(sign, said, re.I):
                self.refused.add(name)
                if self.body() == sent:  # The request did not have it.
                    self.refused.remove(name)
        if self.body() == sent:
            raise refusal

    def dropped(self, error: Exception) -> None:
        """No answer came: llama.cpp closes connections that it has offered to keep open."""
        if self._was_dropped:
            raise error
        self._was_dropped = True

    def was_taken(self) -> list[str]:
        """Returns warnings of what this request lost. A server's own failure teaches nothing."""
        chat, turns = self._chat, self._turns
        if not self._server_has_failed:
            chat.refused |= {name: self._values.get(name) for name in self.refused}
            chat.most_tokens = self._room
        images = sum(len(turn.images) for turn in turns)
        had = {
            "tools": self._persona.tools,
            "images": images,
            "several images": images > 1,
            "voice": True,
        }
        lost = [name for name in had if had[name] and name in self.refused]
        return [_WARNINGS[name] for name in lost + ["length"] * (len(self._fitting()) < len(self._usable()))]

    def _speech(self) -> dict[str, Any]:
        if not self._speaks:
            return {} if self._speaks is None else {"modalities": ["text"]}
        named = None if "voice" in self.refused else self._persona.voice
        voice, asked = named and plain_word(named, "the voice"), {"modalities": ["text", "audio"]}
        if "plain voice" in self.refused:  # OpenAI wants it here, and always wants one.
            return asked | {"audio": {"format": "pcm16", "voice": voice or USUAL_VOICE}}
        return asked | {"audio": {"format": "pcm16"}, "voice": voice}

    def _usable(self) -> list[Turn]:
        turns = [turn for turn in self._turns if not (turn.tool_call and "tools" in self.refused)]
        room = 0 if "images" in self.refused else 1 if "several images" in self.refused else None
        for place, turn in reversed(list(enumerate(turns))) if room is not None else ():
            kept = turn.images[-1:] if room else ()
            turns[place] = replace(turn, images=kept, text=turn.text.removeprefix(COMPOSITE_NOTE).lstrip())
            room = room and not kept
        return turns

    def _fitting(self) -> list[Turn]:
        turns = self._usable()
        told = [turn for turn in turns[:1] if turn.role == "system"]
        tools = 0 if "tools" in self.refused else len(msgspec.json.encode(self._persona.tools))
        room = self._room - sum(map(self._tokens, told)) - tools / CHARACTERS_PER_TOKEN
        return told + fitting(turns[len(told) :], room, self._tokens)

    def _tokens(self, turn: Turn) -> float:
        seconds = len(self._clips.get(turn.id, b"")) / 2 / RATE
        text = len(turn.text) + len(turn.tool_call.arguments if turn.tool_call else "")
        return text / CHARACTERS_PER_TOKEN + seconds * TOKENS_PER_S + len(turn.images) * TOKENS_PER_IMAGE

    def _parts(self, turn: Turn) -> list[Message]:
        parts: list[Message] = [
            {"type": "image_url", "image_url": {"url": data_url("image/jpeg", image)}}
            for image in turn.images
        ]
        if (audio := self._clips.get(turn.id)) and "audio_url" in self.refused:
            data = data_url("audio/wav", audio).partition(",")[2]
            parts.append({"type": "input_audio", "input_audio": {"data": data, "format": "wav"}})
        elif audio:
            parts.append({"type": "audio_url", "audio_url": {"url": data_url("audio/wav", audio)}})
        text = turn.text or ("(an earlier message)" if turn.role == "user" and not parts else "")
        return parts + [text_part(text)] * bool(text)
