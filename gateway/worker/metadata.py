"""Checks an envelope's metadata and makes it fit to leave the worker."""

import math
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any


class EnvelopeError(ValueError):
    """A model yielded something that the contract does not allow."""


def is_tensor(value: object) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype")


def _is_int(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


Rule = tuple[str, Callable[[Any], object]]
_COUNT: Rule = "an int >= 1", lambda value: _is_int(value) and value >= 1
_NAME: Rule = "a non-empty string", lambda value: isinstance(value, str) and value
_STRING: Rule = "a string", lambda value: isinstance(value, str)
_RULES: dict[str, dict[str, Rule]] = {
    "audio": {"sample_rate": _COUNT, "audiox_task": _NAME},
    "video": {
        "fps": (
            "a number > 0",
            lambda value: isinstance(value, Real) and value is not True and float(value) > 0,
        ),
        "video_fps_multiplier": _COUNT,
        "shape": (
            "a list or tuple of positive ints",
            lambda value: isinstance(value, list | tuple) and all(map(_COUNT[1], value)),
        ),
    },
    "actions": {"raw_action_dim": _COUNT, "action_mode": _NAME, "domain_id": ("an int", _is_int)},
    "transfer": {
        "controls": (
            "a mapping of string to tensor",
            lambda value: (
                isinstance(value, Mapping)
                and all(isinstance(k, str) and is_tensor(v) for k, v in value.items())
            ),
        ),
        "hints": ("a list of strings", lambda value: isinstance(value, list) and all(map(_STRING[1], value))),
    },
    "text": {"text_output": _STRING, "think_text": _STRING},
    "common": {"action_only_output": ("a bool", lambda value: isinstance(value, bool))},
    "usage": {"context_tokens": _COUNT, "input_tokens": _COUNT, "output_tokens": _COUNT},
}


def public_metadata(metadata: object) -> dict[str, Any]:
    """`metadata` without `internal`, as plain data. Errors name fields and types, never values."""
    if metadata is None:
        return {}
    if not isinstance(metadata, Mapping):
        raise EnvelopeError(f"metadata must be a mapping, not {type(metadata).__name__}")
    public = {name: group for name, group in metadata.items() if name != "internal" and group is not None}
    for name, rules in _RULES.items():
        group = public.get(name, {})
        if not isinstance(group, Mapping):
            raise EnvelopeError(f"metadata.{name} must be a mapping, not {type(group).__name__}")
        for field, (wanted, holds) in rules.items():
            if group.get(field) is not None and not holds(group[field]):
                raise EnvelopeError(f"metadata.{name}.{field} must be {wanted}")
    return {str(name): _plain(group) for name, group in public.items()}


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return str(value)
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if is_tensor(value):
        return {"shape": list(value.shape), "dtype": str(value.dtype).removeprefix("torch.")}
    return {"type": type(value).__name__}
