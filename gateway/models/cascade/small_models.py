"""The built-in language model: one small model talks, one looks, and the kind of turn chooses."""

import re
from collections.abc import Callable, Generator, Sequence
from datetime import datetime
from typing import NamedTuple

from msgspec.structs import replace

from duplex import Persona, Prompt, Turn
from duplex.input.turn_signals import QUESTION_MARKS, is_backchannel
from gateway.models.cascade import watching
from gateway.models.cascade.history import as_shown, last_request
from gateway.models.cascade.intent import Intents
from gateway.models.cascade.smolvlm import SmolVlm, SmolVlmChat
from gateway.models.cascade.stages import Camera
from gateway.models.cascade.text_model import TextChat, TextModel
from gateway.protocols.chat_completions import Piece

# The model is surer of what is absent, at about 0.1 or less, than of what is there.
LIKELY_YES = 0.2
_WHOLE_SENTENCES = re.compile(r".*[.!?](?=\s|$)", re.DOTALL)
# The models would make up an answer to each of these.
CANNOT = {
    "current_events": "I can't look that up, because I have no connection to the internet.",
    "action": "Sorry, I can't do that. I can only talk with you and look through the camera.",
}
# The model gets facts about itself wrong. With instructions it may be someone else, so then it answers.
OWN_ANSWERS = {
    "identity": "I'm a small voice assistant. I can chat, tell you what I see, and watch for something.",
    "sound_check": "Yes, I can hear you.",
    "goodbye": "Goodbye!",
}


class SmallModels:
    max_sentences: int | None = 3
    history_characters: int | None = None
    offers_tools, misses_small_things = False, True

    def __init__(self, intents: Intents, text: TextModel, vision: SmolVlm) -> None:
        self._intents, self._text, self._vision = intents, text, vision

    def new_chat(self) -> "RoutedChat":
        return RoutedChat(self._intents.for_call(), TextChat(self._text), self._vision)


class _Judged(NamedTuple):
    turn: Turn
    kind: str  # Of an answer, that of its question.


class RoutedChat:
    def __init__(self, kind_of: Callable[[str], str], text: TextChat, vision: SmolVlm) -> None:
        self._kind_of, self._text, self._vision, self._looking = kind_of, text, vision, SmolVlmChat(vision)
        self._frames: dict[str, bytes] = {}  # By its turn's id, the frame that a question was about.
        self._cut: set[str] = set()  # Answers that were interrupted.

    def prepare(self, history: Sequence[Turn], persona: Persona, frame: bytes | None) -> None:
        judged = self._judged([*history, Turn("", "user")])
        if frame:
            self._looking.prepare(self._about_the_view(judged, persona, frame))
        else:
            self._text.prepare([each.turn for each in judged], persona)

    def expects_more(self, history: Sequence[Turn], persona: Persona, text: str) -> bool:
        turns = [each.turn for each in self._judged([*history, Turn("", "user")])]
        return self._text.expects_more(as_shown([*turns, Turn("", "user", text)], None, {}), persona)

    def sees(self, image: bytes, thing: str) -> bool:
        return self._vision.likelihood(image, thing) > LIKELY_YES

    def reply(self, prompt: Prompt, camera: Camera, language: str | None) -> Generator[Piece, None, None]:
        if prompt.note:
            yield Piece(prompt.note)
            return
        self._cut = {turn.id for turn in prompt.history if turn.id in self._cut} | prompt.played_ms.keys()
        judged = self._judged(prompt.history)
        last, kind = judged[-1]
        if not camera.frame:
            self._frames = {}  # Shown an earlier frame, the model would take it for the present.
        if (fixed := self._fixed_answer(judged, prompt.persona, camera, language)) is not None:
            yield Piece(fixed or "Okay." * (not last.spoken))
        elif kind == "look":
            turns = self._about_the_view(judged, prompt.persona, camera.frame)
            self._frames = {turn.id: self._frames[turn.id] for turn in turns if turn.id in self._frames}
            self._frames |= {last.id: camera.frame} if camera.frame else {}
            yield from self._looking.reply(turns, prompt.persona)
        else:
            yield from self._text.reply([each.turn for each in judged], prompt.persona, _opening(last, kind))

    def _fixed_answer(
        self, judged: list[_Judged], persona: Persona, camera: Camera, language: str | None
    ) -> str | None:
        """For a turn that needs no model. An empty answer is silence."""
        (last, kind), now = judged[-1], datetime.now().astimezone()
        before = judged[-2] if len(judged) > 1 else None
        if kind == "never_mind" and before and before.kind == "watch":
            kind = "end_watch"
        match kind:
            case "stop" | "never_mind":
                return ""
            case "time":
                return f"It is {now:%-I:%M %p}."
            case "date":
                return f"Today is {now:%A, %B %-d, %Y}."
            case "identity" | "sound_check" | "goodbye" if not persona.instructions:
                return OWN_ANSWERS[kind]
            case "repeat" if before and before.turn.role == "assistant":
                return before.turn.text
            case "recall" if not before:
                return "You haven't told me that yet."
            case "end_watch":
                camera.watch(None)
                return watching.STOPPED if camera.watched else "Okay."
            case "watch":
                return watching.begin(watching.thing_asked_for(last.text), camera)
            case "look" if not any(
                turn.images for turn in self._about_the_view(judged, persona, camera.frame)
            ):
                return watching.CAMERA_OFF
        # The model would take "yeah" for a request to say its last answer again.
        has_answered = (
            before and before.turn.role == "assistant" and not before.turn.text.endswith(QUESTION_MARKS)
        )
        return "" if has_answered and last.text and is_backchannel(last.text, language) else CANNOT.get(kind)

    def _judged(self, history: Sequence[Turn]) -> list[_Judged]:
        """Alternating turns, each with its kind."""
        captioned = {turn.id for turn in history if turn.text and turn.images}
        judged, kind = [], ""
        for turn in as_shown(self._without_broken_parts(history), None, {}):
            if turn.role == "user":
                kind = self._kind(turn, kind, turn.id in captioned)
            judged.append(_Judged(turn, kind if turn.role != "system" else "talk"))
        return judged

    def _without_broken_parts(self, history: Sequence[Turn]) -> list[Turn]:
        """The model would copy half a sentence, and take up a request that the user has broken off."""
        turns: list[Turn] = []
        is_unanswered = False
        for turn in history:
            if turn.id in self._cut and turn is not history[-1]:
                whole = _WHOLE_SENTENCES.match(turn.text)
                turns += [replace(turn, text=whole[0])] if whole else []
                is_unanswered = not whole
                continue
            kind = self._kind_of(turn.text) if turn.role == "user" and turn.text else ""
            is_stop = kind in ("stop", "never_mind")
            if is_stop or (is_unanswered and kind not in ("follow_up", "repeat")):
                del turns[len(turns) - len(last_request(turns)) :]
            # A request to repeat half an answer leaves its question standing.
            if not (is_unanswered and kind == "repeat" and turns) and (not is_stop or turn is history[-1]):
                turns.append(turn)
            is_unanswered = False
        return turns

    def _kind(self, turn: Turn, before: str, is_caption: bool) -> str:
        """Some clients send their camera as a stream of images, so an image alone decides nothing."""
        kind = self._kind_of(turn.text) if turn.text else "look" if turn.images else "talk"
        if kind == "follow_up":
            return (
                "look" if is_caption or len(turn.images) == 1 or before in ("look", "watch", "") else "talk"
            )
        return "look" if is_caption and kind in ("talk", "request") else kind

    def _about_the_view(self, judged: list[_Judged], persona: Persona, frame: bytes | None) -> list[Turn]:
        """The question, and the one before if that was about the view too. Other talk would mislead it.

        With no frame, every earlier one counts, because it may have brought an image of its own.
        """
        earlier = [each.turn for each in judged[-3 if frame else 0 : -1] if each.kind == "look"]
        last = judged[-1].turn
        return as_shown(
            [*earlier, last], persona.instructions, self._frames | ({last.id: frame} if frame else {})
        )


def _opening(asked: Turn, kind: str) -> str:
    """Left to begin by itself, the model refuses harmless requests, and mixes up who has said what."""
    if kind == "recall":
        return "Your" if " my " in asked.text else "You"
    return "Sure!" if kind == "request" else ""
