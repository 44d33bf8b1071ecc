"""The value of `--worker`."""

import re
from typing import NamedTuple
from urllib.parse import parse_qsl, quote, urlencode, urlsplit, urlunsplit

from gateway.base.errors import UserError

BUILT_IN_MODELS = ("echo", "cascade", "minicpm-o")


class WorkerSpec(NamedTuple):
    """`target` is a URL, or the model of a child process, which then takes `options`."""

    target: str
    model: str = ""
    slots: int | None = None
    options: tuple[tuple[str, str], ...] = ()
    # If set, it takes only callers who have waited this long because all other workers were full.
    overflow_after_s: float | None = None
    name: str = ""  # From the workers file.
    drains: bool = False

    @property
    def is_child(self) -> bool:
        return "://" not in self.target

    @property
    def identity(self) -> str:
        """The same on every gateway that names this worker, and without its key, so that it can be shared."""
        parts = urlsplit(self.target)
        netloc = parts.netloc.rpartition("@")[2].lower()
        return (
            urlunsplit(parts._replace(netloc=netloc, path=parts.path.rstrip("/"))) if netloc else self.target
        )

    @property
    def text(self) -> str:
        """The `--worker` value of a worker that has a URL."""
        url = self.target.partition("#")[0]
        ours = {"model": self.model or None, "slots": self.slots, "overflow_after": self.overflow_after_s}
        query = urlencode({name: value for name, value in ours.items() if value is not None})
        return f"{url}{'&' if '?' in url else '?'}{query}"


def parse_spec(text: str) -> WorkerSpec:
    target, _, query = text.partition("?")
    options = dict(parse_qsl(query, keep_blank_values=True))
    model, slots = options.pop("model", ""), options.pop("slots", None)
    if slots is not None and not (slots.isdecimal() and int(slots) > 0):
        raise UserError(f"--worker: slots must be a whole number above 0, not {slots!r}")
    spec = WorkerSpec(
        target, model, int(slots) if slots else None, overflow_after_s=_overflow_after_s(options)
    )
    if not spec.is_child:
        try:
            _ = urlsplit(target).port
        except ValueError as error:
            raise UserError(f"--worker: the URL is malformed: {error}") from error
        target += f"?{urlencode(options)}" if options else ""
        return spec._replace(target=f"{target}#{quote(model)}" if model else target)
    if target not in BUILT_IN_MODELS and not re.fullmatch(r"[\w.]+:[^\W\d]\w*", target):
        choices = ", ".join(BUILT_IN_MODELS)
        raise UserError(
            f"--worker {target}: give {choices}, package.module:Class or a URL such as ws://host:9000"
        )
    return spec._replace(options=tuple(options.items()))


def _overflow_after_s(options: dict[str, str]) -> float | None:
    after = options.pop("overflow_after", None)
    overflow = options.pop("overflow", "0" if after is None else "1")
    if overflow not in ("0", "1") or not re.fullmatch(r"\d{1,5}(\.\d+)?", after or "0"):
        raise UserError("--worker: overflow must be 0 or 1, and overflow_after a number of seconds")
    return float(after or 0) if overflow == "1" else None


def shown(url: str) -> str:
    """`url` without the parts that may hold a secret."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
