"""Chooses a client's dialect from its request, because dialects differ in who speaks first."""

from starlette.requests import HTTPConnection

from gateway.dialects.base import Dialect
from gateway.dialects.openai import OpenAI


def choose_dialect(request: HTTPConnection) -> type[Dialect]:
    return OpenAI
