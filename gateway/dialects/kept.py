"""The attributes of a dialect that go with its call to another gateway."""

from typing import Any, ClassVar

import msgspec


class Kept:
    # By name, each attribute's type. Another release reads them, so a name is never used for something else.
    kept: ClassVar[dict[str, Any]] = {}

    def save(self) -> dict[str, Any]:
        found = {name: getattr(self, name) for name in self.kept}
        return {name: value.save() if isinstance(value, Kept) else value for name, value in found.items()}

    def restore(self, saved: dict[str, Any]) -> None:
        """Raises `ValueError` for what it cannot read."""
        for name in filter(saved.__contains__, self.kept):
            if isinstance(part := getattr(self, name), Kept):
                part.restore(saved[name])
            else:
                setattr(self, name, msgspec.convert(saved[name], self.kept[name]))
