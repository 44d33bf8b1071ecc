"""The real vllm-omni: its client's modules."""

import importlib
import importlib.util
import sys
import types


def vllm_omni(module):
    """Imports a part that needs no torch, without running the package's start-up code."""
    if "vllm_omni" not in sys.modules:
        package = types.ModuleType("vllm_omni")
        package.__path__ = importlib.util.find_spec("vllm_omni").submodule_search_locations
        sys.modules["vllm_omni"] = package
    return importlib.import_module(f"vllm_omni.{module}")
