"""PersonaPlex's prompts, which are the same on its own server and on vLLM-Omni."""

from msgspec.structs import replace

from duplex.contract import Capabilities, Open
from gateway.prompts.record import system_prompt

# The servers join a voice's name to a path, so only these are ever passed on.
VOICES = frozenset(
    f"{kind}{sex}{n}" for kind, count in (("nat", 4), ("var", 5)) for sex in "fm" for n in range(count)
)
INSTRUCTIONS = "You enjoy having a good conversation."
# Each token of the prompt takes the model a step, during which the caller waits.
HISTORY_CHARACTERS = 600

# What all models of Moshi's family have in common. Moshi itself takes no text at all.
FRAME_MODEL = Capabilities(
    step_ms=80, endless_speech=True, pictures=False, composites=False, tokens_per_unit=1, history_characters=0
)
PROMPTED_MODEL = replace(
    FRAME_MODEL, history_characters=HISTORY_CHARACTERS, features=frozenset({"instructions"})
)
MODEL = replace(PROMPTED_MODEL, features=frozenset({"instructions", "voice"}), voices=VOICES)


def text_prompt(call: Open) -> str:
    return system_prompt(call, INSTRUCTIONS)


def voice_file(call: Open) -> str:
    return f"{(call.persona.voice or 'natf2').upper()}.pt"
