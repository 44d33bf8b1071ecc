"""The rules of a call, with no I/O and no clock. The names below are the public ones."""

from duplex.contract import Capabilities, Cue, Open, Persona, Prompt, Turn, Unit
from duplex.model import Model
from duplex.slicer import Slice, Slicer

__all__ = ["Capabilities", "Cue", "Model", "Open", "Persona", "Prompt", "Slice", "Slicer", "Turn", "Unit"]
