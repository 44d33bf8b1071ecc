"""The rules of a call, with no I/O and no clock. The names below are the public ones."""

from duplex.contract import Capabilities, Cue, Open, Persona, Prompt, Tool, ToolCall, Turn, Unit
from duplex.input.slicer import Slice, Slicer
from duplex.model import Model

__all__ = [
    "Capabilities",
    "Cue",
    "Model",
    "Open",
    "Persona",
    "Prompt",
    "Slice",
    "Slicer",
    "Tool",
    "ToolCall",
    "Turn",
    "Unit",
]
