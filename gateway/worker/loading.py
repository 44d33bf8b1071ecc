"""Finds a model's class by name and makes it, with options from the command line."""

import importlib.util
import inspect
import pkgutil
import sys
from collections.abc import Mapping
from pathlib import Path

import msgspec

from duplex.contract import Capabilities
from duplex.model import Model
from gateway.base import progress
from gateway.base.errors import UserError

_BUILT_IN = {
    "echo": "gateway.models.echo:Echo",
    "cascade": "gateway.models.cascade.model:Cascade",
    "minicpm-o": "gateway.models.minicpm_o:MiniCpmO",
}
# The packages that each stage of the cascade needs, unless this option names a server for it.
_CASCADE_NEEDS = {
    "stt_url": ("torch", "transformers", "silero_vad"),
    "llm_url": ("torch", "transformers"),
    "tts_url": ("piper",),
}


def check_installed(name: str, options: Mapping[str, str]) -> None:
    extra, modules = name, {"torch", "transformers", "minicpmo"} if name == "minicpm-o" else set()
    if name == "cascade":
        extra, modules = (
            "models",
            {each for url, needs in _CASCADE_NEEDS.items() if not options.get(url) for each in needs},
        )
    if missing := [module for module in sorted(modules) if importlib.util.find_spec(module) is None]:
        raise UserError(
            f"the {name} model needs {', '.join(missing)}: run `pip install '.[{extra}]'` in the project's "
            "folder, or use `--worker echo` or a worker's URL"
        )


def load_model(name: str, options: Mapping[str, str], device: str | None = None) -> Model:
    check_installed(name, options)
    if name in _BUILT_IN:
        name = _BUILT_IN[name]
    elif ":" not in name:
        raise UserError(f"--model {name}: give {', '.join(_BUILT_IN)} or package.module:Class")
    else:
        sys.path.insert(0, str(Path.cwd()))
    try:
        kind = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"cannot import the model {name}: {error}; install it or start in its folder"
        ) from error
    if not (isinstance(kind, type) and issubclass(kind, Model)):
        raise UserError(f"{name} must be a class that extends duplex.Model")
    if device and "device" in inspect.signature(kind).parameters:
        options = {"device": device, **options}
    progress.step(f"loading {kind.__name__}")
    model = kind(**_arguments(kind, options))
    try:
        msgspec.convert(msgspec.to_builtins(model.capabilities), Capabilities)
    except (msgspec.ValidationError, TypeError) as error:
        raise UserError(f"{name}.capabilities: {error}") from error
    if not model.capabilities.duplex and kind.respond is Model.respond:
        raise UserError(f"{name} is not duplex, so it needs a respond method")
    return model


def _arguments(kind: type[Model], options: Mapping[str, str]) -> dict[str, object]:
    parameters = inspect.signature(kind, eval_str=True).parameters
    arguments: dict[str, object] = {}
    for name, text in options.items():
        if name not in parameters:
            raise UserError(
                f"{kind.__name__} has no option {name!r}; it takes: {', '.join(parameters) or 'none'}"
            )
        annotation = parameters[name].annotation
        try:
            arguments[name] = msgspec.convert(
                text, str if annotation is inspect.Parameter.empty else annotation, strict=False
            )
        except msgspec.ValidationError as error:
            raise UserError(f"the option {name}={text}: {error}") from error
    return arguments
