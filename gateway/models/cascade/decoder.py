"""Runs a language model's layers, and keeps their attention cache so that only what is new is read."""

import copy
import re
import threading
from collections.abc import Generator, Mapping, Set
from typing import Any

import torch
from transformers import DynamicCache

from duplex import Persona
from gateway.protocols.chat_completions import Piece

MAX_TOKENS = 200

# A token, or one position of an image.
Symbol = int | tuple[bytes, int]


def as_plain_text(text: str) -> str:
    """What people write must not be read as a chat format's own markers."""
    return re.sub(r"<(?=[\w|])", "< ", text)


class Decoder:
    def __init__(self, layers: Any, head: Any, tokenizer: Any, stop_tokens: Set[int]) -> None:
        self._layers, self._head, self._tokenizer, self._stop_tokens = layers, head, tokenizer, stop_tokens
        self._busy = threading.Lock()
        self._cache = DynamicCache()
        self._cached: list[Symbol] = []

    def fork(self) -> "Decoder":
        """One that has read the same, and goes on by itself."""
        other = Decoder(self._layers, self._head, self._tokenizer, self._stop_tokens)
        other._cache, other._cached = copy.deepcopy(self._cache), self._cached
        return other

    def tokens(self, text: str) -> list[Symbol]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    def weight(self, logits: torch.Tensor, *texts: str) -> float:
        """The chance that one of these comes next."""
        return float(logits.float().softmax(0)[[self.tokens(text)[0] for text in texts]].sum())

    @torch.inference_mode()
    def read(self, symbols: list[Symbol], images: Mapping[bytes, torch.Tensor] = {}) -> torch.Tensor:
        """The logits of the token after `symbols`. Another thread waits for no more than one reading."""
        with self._busy:
            pairs = zip(symbols[:-1], self._cached, strict=False)
            shared = min(len(symbols) - 1, len(self._cached))
            known = next((at for at, (new, old) in enumerate(pairs) if new != old), shared)
            if known < len(self._cached):
                self._cache.crop(known - len(self._cached))
            table = self._layers.get_input_embeddings().weight
            rows = [table[new] if isinstance(new, int) else images[new[0]][new[1]] for new in symbols[known:]]
            state = self._layers(inputs_embeds=torch.stack(rows)[None], cache=self._cache, use_cache=True)
            self._cached = symbols
            logits: torch.Tensor = self._head(state.last_hidden_state[:, -1])[0]
            return logits

    def write(
        self,
        symbols: list[Symbol],
        persona: Persona,
        images: Mapping[bytes, torch.Tensor] = {},
        start: str = "",
    ) -> Generator[Piece, None, None]:
        written, shown = self.tokens(start), ""
        for _ in range(persona.max_output_tokens or MAX_TOKENS):
            token = _pick(self.read([*symbols, *written], images), persona.temperature)
            if token in self._stop_tokens:
                return
            written.append(token)
            # A character may take several tokens.
            text = self._tokenizer.decode(written, skip_special_tokens=True).lstrip().rstrip("\ufffd")
            yield Piece(
                text[len(shown) :], usage={"input_tokens": len(symbols), "output_tokens": len(written)}
            )
            shown = text


def _pick(logits: torch.Tensor, temperature: float | None) -> int:
    if not temperature:
        return int(logits.argmax())
    best = logits.float().topk(20)
    return int(best.indices[torch.multinomial((best.values / max(temperature, 0.01)).softmax(0), 1)])
