"""The built-in language model: one small model talks, one looks, and the kind of turn chooses."""

from collections.abc import Callable, Generator, Sequence
from datetime import datetime
from typing import NamedTuple

from duplex import Persona, Prompt, Turn
from duplex.input.turn_signals import QUESTION_MARKS, is_backchannel
from gateway.models.cascade import watching
from gateway.models.cascade.history import as_shown
from gateway.models.cascade.intent import Intents
from gateway.models.cascade.smolvlm import SmolVlm, SmolVlmChat
from gateway.models.cascade.stages import Camera
from gateway.models.cascade.text_model import TextChat, TextModel
from gateway.protocols.chat_completions import Piece

# The model is surer of what is absent, at about 0.1 or less, than of what is there.
LIKELY_YES = 0.2
# Older turns are not judged again after a failover, and none of them is a question about the camera.
JUDGED_TURNS = 8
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
        judged = self._judged(prompt.history)
        if judged[-1].kind == "repeat" and len(judged) > 2 and judged[-2].turn.id in prompt.played_ms:
            judged = judged[:-2]  # The answer was cut short, so its question is answered again.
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
        """Alternating turns, without earlier requests to stop, which got silence."""
        stops = [
            turn.id
            for turn in history[-JUDGED_TURNS:]
            if turn.role == "user"
            and turn.id
            and turn.text
            and self._kind_of(turn.text) in ("stop", "never_mind")
        ]
        if history[-1].id in stops:  # It is no part of the request before it.
            earlier = self._judged(history[:-1]) if history[:-1] else []
            return [*earlier, _Judged(history[-1], self._kind_of(history[-1].text))]
        turns = as_shown([turn for turn in history if turn.id not in stops], None, {})
        captioned = {turn.id for turn in history if turn.text and turn.images}
        judged, kind = [], ""
        for place, turn in enumerate(turns, -len(turns)):
            if turn.role == "user":
                kind = self._kind(turn, kind, turn.id in captioned) if place >= -JUDGED_TURNS else "talk"
            judged.append(_Judged(turn, kind if turn.role != "system" else "talk"))
        return judged

    def _kind(self, turn: Turn, before: str, is_caption: bool) -> str:
        """Some clients send their camera as a stream of images, so an image alone decides nothing."""
        kind = self._kind_of(turn.text) if turn.text else "look" if turn.images else "talk"
        if kind == "follow_up":
            return (
                "look" if is_caption or len(turn.images) == 1 or before in ("look", "watch", "") else "talk"
            )
        return "look" if is_caption and kind in ("talk", "request") else kind

    def _about_the_view(self, judged: list[_Judged], persona: Persona, frame: bytes | None) -> list[Turn]:
        """The question, and the one before if that was about the view too. Other talk would mislead it."""
        earlier = [each.turn for each in judged[-3:-1] if each.kind == "look"]
        if not frame:
            earlier = [each.turn for each in judged[:-1] if each.kind == "look"]
        last = judged[-1].turn
        return as_shown(
            [*earlier, last], persona.instructions, self._frames | ({last.id: frame} if frame else {})
        )


def _opening(asked: Turn, kind: str) -> str:
    """Left to begin by itself, the model refuses harmless requests, and mixes up who has said what."""
    if kind == "recall":
        return "Your" if " my " in asked.text else "You"
    return "Sure!" if kind == "request" else ""
