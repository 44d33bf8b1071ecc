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
from gateway.base.companion_spec import STAGE_PACKAGES, missing_packages
from gateway.base.errors import UserError

_BUILT_IN = {
    "echo": "gateway.models.echo:Echo",
    "cascade": "gateway.models.cascade.model:Cascade",
    "companion": "gateway.models.companion.model:Companion",
    "minicpm-o": "gateway.models.minicpm_o:MiniCpmO",
}
_STAGES = {"cascade": STAGE_PACKAGES.keys(), "companion": ("stt_url", "tts_url")}


def check_installed(name: str, options: Mapping[str, str]) -> None:
    extra, missing = "models", set[str]()
    for url in _STAGES.get(name, ()) if "only" not in options else ():
        missing.update(() if options.get(url) else missing_packages(url))
    if name == "minicpm-o":
        needed = ("torch", "transformers", "minicpmo")
        extra, missing = name, {module for module in needed if importlib.util.find_spec(module) is None}
    if missing:
        raise UserError(
            f"the {name} model needs {', '.join(sorted(missing))}: run `pip install '.[{extra}]'` in the "
            "project's folder, or use `--worker echo` or a worker's URL"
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
