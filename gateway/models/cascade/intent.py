"""Tells by its meaning what kind of turn the user has taken. The kinds are in intents.toml."""

import itertools
import tomllib
from collections.abc import Callable
from functools import lru_cache
from importlib.resources import files
from typing import Any

import torch
from transformers import AutoModel, AutoTokenizer

from gateway.models import hub
from gateway.models.cascade.stages import fetching

NOUNS = ("dog", "cup", "bicycle", "apple", "book", "chair", "bird", "phone", "hat", "flower", "lamp")
JUDGED_CHARACTERS = 300
RIDGE = 0.03


class Intents:
    """Kernel ridge regression on a sentence encoder, which takes about 20 ms a turn on a CPU."""

    def __init__(self, name: str) -> None:
        with fetching(name, "router"):
            source = hub.pretrained(name, generates=False)
            self._tokenizer: Any = AutoTokenizer.from_pretrained(source)
            self._encoder: Any = AutoModel.from_pretrained(source)
        nouns = itertools.cycle(NOUNS)
        listed = tomllib.loads(files(__package__).joinpath("intents.toml").read_text("utf-8"))
        examples = [
            (text.replace("NOUN", next(nouns)), place)
            for place, texts in enumerate(listed.values())
            for text in texts
            for _ in range(3 if "NOUN" in text else 1)
        ]
        self._kinds, (texts, places) = (
            list(listed),
            zip(*sorted(examples, key=lambda e: len(e[0])), strict=True),
        )
        states = torch.cat([self._encode(texts[at : at + 64]) for at in range(0, len(texts), 64)])
        self._mean = states.mean(0)
        self._examples = self._features(states)
        targets = torch.nn.functional.one_hot(torch.tensor(places)).float()
        self._weights = torch.linalg.solve(self._likeness(states) + RIDGE * torch.eye(len(texts)), targets)

    def for_call(self) -> Callable[[str], str]:
        """The kind of a text. Each call remembers its own."""
        return lru_cache(maxsize=512)(self._kind_of)

    def _kind_of(self, text: str) -> str:
        scores = self._likeness(self._encode((text[-JUDGED_CHARACTERS:],))) @ self._weights
        return self._kinds[int(scores.argmax())]

    @torch.no_grad()
    def _encode(self, texts: tuple[str, ...]) -> torch.Tensor:
        """The last layer knows mostly the topic. An earlier one also knows the form of the sentence."""
        batch = self._tokenizer(list(texts), padding=True, truncation=True, return_tensors="pt")
        layers = self._encoder(**batch, output_hidden_states=True).hidden_states
        shares = batch.attention_mask / batch.attention_mask.sum(1, keepdim=True)
        return torch.einsum("lbtd,bt->bld", torch.stack([layers[len(layers) * 2 // 3], layers[-1]]), shares)

    def _features(self, states: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.normalize(states - self._mean, dim=2).flatten(1)

    def _likeness(self, states: torch.Tensor) -> torch.Tensor:
        return torch.exp(self._features(states) @ self._examples.T / 2 - 1)
