"""A small instruction-tuned model, which does the talking."""

import re
from collections.abc import Generator, Sequence
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from duplex import Persona, Turn
from duplex.history import fitting
from gateway.base.errors import UserError
from gateway.models import hub
from gateway.models.cascade.decoder import Decoder, Symbol, as_plain_text
from gateway.models.cascade.hardware import Hardware
from gateway.models.cascade.stages import fetching
from gateway.protocols.chat_completions import Piece

MAX_HISTORY_CHARACTERS = 2400
# Most cut-off sentences score under this, and whole ones over 0.05.
UNLIKELY_ENDING = 0.025
INSTRUCTIONS = (
    "You are a friendly voice assistant, talking with the user in a live call. You can hear the user. "
    "Keep your answers short."
)
# A model of this size copies the manner of earlier answers better than it follows instructions.
EXAMPLES = (
    ("Hi, am I coming through?", "Hi! Yes, I can hear you well."),
    ("How high is a door?", "A door is about two metres high."),
    ("Cheers, that will do.", "You're welcome!"),
    ("Hello again.", "Hello! What would you like to talk about?"),
)
_SAMPLE = [
    {"role": "user", "content": "Tell me about the weather in London, and name 3 things to do there."},
    {
        "role": "assistant",
        "content": "It often rains. You could visit a museum, walk in a park, or see a play!",
    },
]


class TextModel:
    def __init__(self, name: str, hardware: Hardware) -> None:
        with fetching(name, "llm"):
            source = hub.pretrained(name)
            self.tokenizer: Any = AutoTokenizer.from_pretrained(source)
            model: Any = AutoModelForCausalLM.from_pretrained(source, dtype=hardware.dtype)
        if not self.tokenizer.chat_template:
            raise UserError(f"{name} has no chat template; choose an instruction-tuned model")
        sample = torch.tensor([self.tokenizer.apply_chat_template(_SAMPLE, return_dict=False)])
        hardware.compress_language_model(model.to(hardware.device), sample)
        self.decoder = Decoder(model.base_model, model.lm_head, self.tokenizer, {self.tokenizer.eos_token_id})
        # Every call starts from this reading of the usual instructions.
        usual = TextChat(self).prompt([Turn("", "user")], Persona())
        self.decoder.read(usual[:1])
        self.decoder.read(usual)


class TextChat:
    def __init__(self, model: TextModel) -> None:
        self._tokenizer, self._decoder = model.tokenizer, model.decoder.fork()
        self._first_id = ""

    def prepare(self, turns: Sequence[Turn], persona: Persona) -> None:
        self._decoder.read(self.prompt(turns, persona))

    def expects_more(self, turns: Sequence[Turn], persona: Persona) -> bool:
        """Whether the model would be surprised if the last turn ended here. A reply reuses this reading."""
        bare = Turn("", "user", re.sub(r"\W+$", "", turns[-1].text))
        logits = self._decoder.read(self.prompt([*turns[:-1], bare], persona))
        return self._decoder.weight(logits, "?", ".", "!", self._tokenizer.eos_token) < UNLIKELY_ENDING

    def reply(self, turns: Sequence[Turn], persona: Persona, start: str = "") -> Generator[Piece, None, None]:
        """The answer begins with `start`."""
        return self._decoder.write(self.prompt(turns, persona, is_open=False), persona, start=start)

    def prompt(self, turns: Sequence[Turn], persona: Persona, is_open: bool = True) -> list[Symbol]:
        """If it `is_open`, it stops at the end of the last turn's text."""
        said = [("system", persona.instructions or INSTRUCTIONS)]
        for question, answer in () if persona.instructions else EXAMPLES:
            said += ("user", question), ("assistant", answer)
        said += [(turn.role, turn.text[-MAX_HISTORY_CHARACTERS:]) for turn in self._recent(turns)]
        messages = [{"role": role, "content": as_plain_text(text)} for role, text in said]
        messages[-1]["content"] += "<open>" * is_open
        text = self._tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        return self._decoder.tokens(text.partition("<open>")[0])

    def _recent(self, turns: Sequence[Turn]) -> Sequence[Turn]:
        """Half is dropped at a time, because all that follows a dropped turn has to be read again."""
        first = next((at for at, turn in enumerate(turns) if turn.id and turn.id == self._first_id), 0)
        turns = [*(turn for turn in turns[:first] if turn.role == "system"), *turns[first:]]
        if sum(len(turn.text) for turn in turns) > MAX_HISTORY_CHARACTERS:
            turns = fitting(turns, MAX_HISTORY_CHARACTERS // 2)
            self._first_id = next((turn.id for turn in turns if turn.role != "system"), "")
        return turns
