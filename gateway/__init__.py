"""Everything that waits. The names below are the public ones."""

from gateway.app import Gateway
from gateway.settings import Settings

__all__ = ["Gateway", "Settings"]
