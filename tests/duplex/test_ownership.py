"""Each part of a session writes only its own fields, and all of those are saved."""

import ast
import dataclasses
import inspect

import pytest

from duplex.session import Session
from tests.support.stepped import Stepped

PARTS = {name: type(part) for name, part in vars(Stepped().session.state).items() if hasattr(part, "attach")}
WIRING = ("attach", "measure_with")


def written(kind):
    """The target of each assignment to an attribute, as a path such as ["self", "_tools", "issued"]."""
    for method in ast.parse(inspect.getsource(kind)).body[0].body:
        for node in ast.walk(method):
            if isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load):
                yield method.name, ast.unparse(node).split(".")


@pytest.mark.parametrize("kind", [*PARTS.values(), Session])
def test_nothing_assigns_to_a_field_of_another_part(kind):
    others = {*PARTS, *([] if kind is Session else ["call"])}
    assert not [path for _, path in written(kind) if others & {name.lstrip("_") for name in path[:-1]}]


@pytest.mark.parametrize("kind", PARTS.values())
def test_a_part_keeps_nothing_outside_its_saved_fields(kind):
    kept = {path[1] for method, path in written(kind) if path[0] == "self" and method not in WIRING}
    assert kept and kept <= {field.name for field in dataclasses.fields(kind)}
