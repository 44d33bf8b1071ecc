"""Runs a model's methods one after another, whether they block or are asynchronous."""

import asyncio
import inspect
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
_END = object()


class ModelThread:
    """Blocking code always runs on the same thread, because torch's modes are per thread."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "model")

    async def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if inspect.iscoroutinefunction(function):
            return await function(*arguments)
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)

    async def stream(
        self, method: Callable[[Any], Any], argument: Any, convert: Callable[[object], T]
    ) -> AsyncGenerator[T, None]:
        """What `method(argument)` yields, converted where it was made: a GPU copy blocks too."""
        source = method(argument) if inspect.isasyncgenfunction(method) else await self.call(method, argument)
        if isinstance(source, AsyncIterable):
            try:
                async for envelope in source:
                    yield convert(envelope)
            finally:
                if isinstance(source, AsyncGenerator):
                    await source.aclose()
            return
        envelopes = iter([source] if isinstance(source, Mapping) else source or ())

        def step() -> list[T]:
            envelope = next(envelopes, _END)
            return [] if envelope is _END else [convert(envelope)]

        try:
            while made := await self.call(step):
                yield made[0]
        finally:
            if isinstance(envelopes, Generator):
                self._thread.submit(envelopes.close)

    async def close(self) -> None:
        """Returns once the model has really stopped."""
        await asyncio.to_thread(self._thread.shutdown)
