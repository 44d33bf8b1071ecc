"""PersonaPlex's prompts, which are the same on its own server and on vLLM-Omni."""

from duplex.contract import Capabilities, Feature, Open
from gateway.prompts.minicpm import system_prompt

# The servers join a voice's name to a path, so only these are ever passed on.
VOICES = frozenset(
    f"{kind}{sex}{n}" for kind, count in (("nat", 4), ("var", 5)) for sex in "fm" for n in range(count)
)
FEATURES: frozenset[Feature] = frozenset({"instructions", "voice"})
INSTRUCTIONS = "You enjoy having a good conversation."
# Each token of the prompt takes the model a step, during which the caller waits.
TRANSCRIPT_CHARACTERS = 600

# What all models of Moshi's family have in common.
FRAME_MODEL = Capabilities(
    step_ms=80, endless_speech=True, pictures=False, composites=False, tokens_per_unit=1
)


def text_prompt(call: Open) -> str:
    return system_prompt(call, INSTRUCTIONS, TRANSCRIPT_CHARACTERS)


def voice_file(call: Open) -> str:
    return f"{(call.persona.voice or 'natf2').upper()}.pt"
