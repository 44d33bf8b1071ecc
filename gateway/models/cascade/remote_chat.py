"""A server's model as the cascade's language model. It decides for itself what a turn asks of it."""

import re
from collections.abc import Generator, Sequence
from contextlib import closing
from datetime import datetime

import httpx
from msgspec.structs import replace

from duplex import Persona, Prompt, Turn
from gateway.models.cascade import watch_tool, watching
from gateway.models.cascade.history import ILLUSTRATED_TURNS, as_shown, last_request
from gateway.models.cascade.servers import Server
from gateway.models.cascade.speakable import Speakable
from gateway.models.cascade.stages import Camera, question_about
from gateway.models.cascade.watching import WATCH
from gateway.prompts.chat_request import ASSUMED_CONTEXT_TOKENS, Chat, ChatRequest, ChatServer
from gateway.prompts.turn_images import with_images
from gateway.protocols import chat_completions
from gateway.protocols.chat_completions import Piece

SPOKEN_STYLE = "You are in a voice call. Answer briefly, in plain spoken sentences."
# Without it, a model answers a question about the camera with an invented scene.
NO_IMAGE = "The camera is off. There is no picture."
# A model that cannot be told not to think needs room for that before its yes or no.
LOOKING_TOKENS = 2048


class RemoteLanguageModel(Server):
    stage, task = "llm", "text-generation"
    max_sentences: int | None = None
    offers_tools, misses_small_things = True, False

    history_characters: int | None = None

    def new_chat(self) -> "RemoteChat":
        return RemoteChat(self._http, Chat(self._server))

    def _try(self) -> None:
        chat = Chat(ChatServer(self.model.id, self.model.context_tokens or ASSUMED_CONTEXT_TOKENS))
        request = ChatRequest(
            chat, [Turn("", "user", "Hello.")], Persona(max_output_tokens=1, tools=(WATCH,))
        )
        list(_stream(self._http, request))
        self._server = ChatServer(self.model.id, chat.server.context_tokens, frozenset(request.refused))
        self.history_characters = self._server.history_characters


class RemoteChat:
    def __init__(self, http: httpx.Client, chat: Chat) -> None:
        self._http, self._chat = http, chat
        self._frames: dict[str, bytes] = {}  # By its turn's id, the frame that a question was about.
        # The time of each turn would make the server read the whole prompt again.
        self._began = f"The call began on {datetime.now().astimezone():%A, %B %-d, %Y, at %H:%M %Z}."

    @property
    def takes_images(self) -> bool:
        return "images" not in self._chat.refused

    def prepare(self, history: Sequence[Turn], persona: Persona, frame: bytes | None) -> None:
        """The protocol has no way to work ahead."""

    def expects_more(self, history: Sequence[Turn], persona: Persona, text: str) -> bool:
        """Asking a server at every pause would cost more time than it saves."""
        return False

    def sees(self, image: bytes, thing: str) -> bool:
        asked, words, said = [Turn("", "user", question_about(thing), (image,))], Speakable(True), ""
        persona = Persona(temperature=0, max_output_tokens=LOOKING_TOKENS)
        request = ChatRequest(self._chat, asked, persona, thinks=False)
        with closing(_stream(self._http, request)) as pieces:
            while "images" not in request.refused and (piece := next(pieces, None)):
                if re.search(r"\b(yes|no)\W", said := said + words.feed(piece.text).lower()):
                    break
        answer = re.search(r"\b(yes|no)\b", said + words.flush().lower())
        return bool(answer and answer[0] == "yes" and "images" not in request.refused)

    def reply(self, prompt: Prompt, camera: Camera, language: str | None) -> Generator[Piece, None, None]:
        history, persona, takes_tools = (
            prompt.history,
            prompt.persona,
            "tools" not in self._chat.server.refused,
        )
        asked = " ".join(turn.text for turn in last_request(history))
        if prompt.note:
            shown = self._shown([*history, watching.report_turn(prompt.note)], camera, persona)
            yield from self.complete(shown, replace(persona, tools=None))
        elif takes_tools and (camera.seen or camera.watched):
            yield from watch_tool.reply(
                self.complete, self._shown(history, camera, persona), persona, camera.watch
            )
        elif not takes_tools and camera.watched and watching.cancels(asked):
            camera.watch(None)
            yield Piece(watching.STOPPED)
        elif not takes_tools and (thing := watching.requested(asked)):
            yield Piece(watching.begin(thing, camera))
        else:
            yield from self.complete(self._shown(history, camera, persona), persona)

    def complete(
        self, turns: Sequence[Turn], persona: Persona, thinks: bool = True
    ) -> Generator[Piece, None, None]:
        return _stream(self._http, ChatRequest(self._chat, turns, persona, thinks=thinks))

    def _shown(self, history: Sequence[Turn], camera: Camera, persona: Persona) -> list[Turn]:
        last, told = history[-1], [persona.instructions or f"{SPOKEN_STYLE} {self._began}"]
        if not camera.frame:
            self._frames = {}  # Shown an earlier frame, a model would take it for the present.
            told += [NO_IMAGE] * (not any(turn.images for turn in history))
        elif last.role == "user":
            self._frames = dict([*self._frames.items(), (last.id, camera.frame)][-ILLUSTRATED_TURNS:])
            if not last.images:
                history = [*history[:-1], with_images(last, camera.seen)]
        return as_shown(history, " ".join(told), self._frames, joins_texts=False)


def _stream(http: httpx.Client, request: ChatRequest) -> Generator[Piece, None, None]:
    with chat_completions.named_failures():
        while True:
            try:
                response = http.send(
                    http.build_request("POST", "chat/completions", json=request.body()), stream=True
                )
            except (httpx.RemoteProtocolError, httpx.ReadError) as error:
                request.dropped(error)
                continue
            with closing(response):
                if not response.is_error:
                    yield from (Piece(warning=warning) for warning in request.was_taken())
                    reader = chat_completions.StreamReader()
                    for data in response.iter_bytes():
                        yield from reader.feed(data)
                    return reader.finish()
                said = next(response.iter_bytes(), b"")
            request.adapt(chat_completions.HttpError(response.status_code, said))
