"""Any OpenAI-compatible vision model as the cascade's language model."""

from collections.abc import Generator, Sequence
from urllib.parse import urlsplit

import httpx

from duplex import Persona, Turn
from gateway.base.errors import UserError
from gateway.base.worker_spec import shown
from gateway.protocols import completions

SPOKEN_STYLE = "You are in a voice call. Answer briefly, in plain spoken sentences."


class RemoteLanguageModel:
    """It keeps no state, so it is every call's `Chat` as well."""

    max_sentences: int | None = None

    def __init__(self, url: str, model: str | None) -> None:
        key = urlsplit(url).password
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        try:
            self._http = httpx.Client(base_url=shown(url), headers=headers, timeout=completions.TIMEOUT)
            self._model = model or completions.models(self._http.get("models").raise_for_status())[0].id
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, IndexError) as error:
            raise UserError(
                f"--llm-url {shown(url)} lists no model ({type(error).__name__}): "
                "check that it is running and that the URL ends in /v1, or give --llm-model"
            ) from error

    def new_chat(self) -> "RemoteLanguageModel":
        return self

    def prepare(self, turns: Sequence[Turn]) -> None:
        """The protocol has no way to work ahead."""

    def reply(self, turns: Sequence[Turn], persona: Persona) -> Generator[str, None, None]:
        style = [] if turns[0].role == "system" else [Turn("", "system", SPOKEN_STYLE)]
        body = completions.request_body(
            self._model, list(map(completions.message, [*style, *turns])), persona
        )
        reader = completions.StreamReader()
        with (
            completions.named_failures(),
            self._http.stream("POST", "chat/completions", json=body) as response,
        ):
            if response.is_error:
                raise completions.refusal_for(response.status_code, next(response.iter_bytes(), b""))
            for data in response.iter_bytes():
                yield from (piece.text for piece in reader.feed(data))
            reader.finish()
