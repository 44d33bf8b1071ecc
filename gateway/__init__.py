"""The gateway: everything that does I/O. The names below are the public ones."""

import importlib
import os
from typing import TYPE_CHECKING

# onnxruntime reports to its makers, unless this is set before it is first imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

if TYPE_CHECKING:
    from gateway.base.settings import Settings
    from gateway.recording.timeline import read_call
    from gateway.server.app import Gateway
else:

    def __getattr__(name: str) -> object:
        # Loaded on first use, so that the command can catch a Ctrl-C during its imports.
        if name not in __all__:
            raise AttributeError(f"module 'gateway' has no attribute {name!r}")
        module = "gateway.recording.timeline" if name == "read_call" else "gateway.server.app"
        return getattr(importlib.import_module(module), name)


__all__ = ["Gateway", "Settings", "read_call"]
