"""Imports the parts of the real vllm-omni that need no torch, without running its package's start-up code."""

import importlib
import importlib.util
import sys
import types


def vllm_omni(module):
    if "vllm_omni" not in sys.modules:
        package = types.ModuleType("vllm_omni")
        package.__path__ = importlib.util.find_spec("vllm_omni").submodule_search_locations
        sys.modules["vllm_omni"] = package
    return importlib.import_module(f"vllm_omni.{module}")
