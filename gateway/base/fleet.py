"""The workers that the operator has named: by `--worker`, and in the `--workers-file`, which may change."""

import logging
import re
import tomllib
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from gateway.base.errors import UserError
from gateway.base.worker_spec import WorkerSpec, parse_spec

log = logging.getLogger(__name__)


class _Entry(msgspec.Struct, forbid_unknown_fields=True):
    url: str
    drain: bool = False


class Fleet:
    def __init__(
        self, flagged: Sequence[WorkerSpec], path: Path | None, check: Callable[[str], object]
    ) -> None:
        """`check` raises `UserError` for a URL that no link can use."""
        self._flagged, self._path, self._check = flagged, path, check
        self.specs, self.text = list(flagged), ""
        if path:
            self._load(path)

    def reload(self) -> bool:
        """It may run on a thread, beside the calls."""
        if not self._path:
            return False
        try:
            self._load(self._path)
        except UserError as error:
            log.error("%s; the workers stay as they were", error)
            return False
        listed = [spec.name + " (draining)" * spec.drains for spec in self.specs if spec.name]
        log.info("read the workers file again: %s", ", ".join(listed) or "it lists none")
        return True

    def _load(self, path: Path) -> None:
        specs, text, name = list(self._flagged), "", None
        try:
            found = tomllib.loads(text := path.read_text("utf-8-sig"))
            tables = found.pop("workers", None)
            # A file that is being written is empty for a moment, and that must not drain every worker.
            if found or not isinstance(tables, dict):
                name = next(iter(found), None)
                raise ValueError(
                    "it must hold only [workers.NAME] tables, or just [workers] if there are none"
                )
            for name, fields in tables.items():
                specs.append(self._spec(name, msgspec.convert(fields, _Entry), specs))
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or str(error).replace("$.", "")
            raise UserError(f"--workers-file {path}{_line_of(text, name, cause)}: {cause}") from None
        self.specs, self.text = specs, text

    def _spec(self, name: str, entry: _Entry, earlier: list[WorkerSpec]) -> WorkerSpec:
        if not re.fullmatch(r"[\w.-]{1,64}", name):
            raise ValueError("a name has up to 64 letters, digits, dots, dashes and underscores")
        if "://" not in entry.url.partition("?")[0]:
            raise ValueError("`url` must be a URL, such as ws://host:9000")
        try:
            spec = parse_spec(entry.url.strip())._replace(name=name, drains=entry.drain)
            self._check(spec.target)
        except UserError as error:
            raise ValueError(re.sub(r"^--worker", "`url`", str(error))) from None
        if twin := next((each for each in earlier if each.identity == spec.identity), None):
            raise ValueError(f"`url` is the same as that of {twin.name or 'a --worker'}")
        return spec


def _line_of(text: str, table: str | None, cause: str) -> str:
    """tomllib gives a line only for bad syntax, so this finds the table and the key that `cause` names."""
    start = table and re.search(rf"^[^#\n=]*(?<![\w-]){re.escape(table)}[\"']?\s*[].=]", text, re.M)
    if not start:
        return ""
    named = re.findall(r"`(\w+)`", cause)
    within = re.split(r"\n\s*\[", text[start.start() :])[0]
    key = re.search(rf"^[ \t]*{named[-1]}\s*=", within, re.M) if named else None
    return f", line {text.count(chr(10), 0, start.start() + (key.start() if key else 0)) + 1}"
