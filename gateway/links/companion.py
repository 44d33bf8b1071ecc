"""Where a gateway's calls find their companion, and what it offers for each model."""

import logging

from duplex.abilities import abilities, companion_share
from duplex.contract import Capabilities, Feature
from gateway.base.companion_spec import ask_for, parse_companion
from gateway.links.base import LinkError, LinkOptions
from gateway.links.native import CHILD_SCHEME, NativeEndpoint

log = logging.getLogger(__name__)


class CompanionEndpoint(NativeEndpoint):
    waits_for_finish = False  # It has no slot in the pool, and the end of a call must not wait for it.


class Companion:
    def __init__(self, text: str, options: LinkOptions) -> None:
        self._spec = spec = parse_companion(text)
        self.endpoint = (
            CompanionEndpoint(spec.url or f"{CHILD_SCHEME}{spec.socket}", options) if spec else None
        )
        # What a remote one said last. Until it has, calls expect what every companion has by default.
        self._remote: frozenset[Feature] = frozenset({"transcription", "set_sentences"})
        self._described: dict[str, str] = {}  # By the model's name.

    async def probe(self) -> None:
        if self.endpoint and self._spec and self._spec.url:
            try:
                self._remote = (await self.endpoint.probe()).features
            except LinkError as error:
                log.warning("%s. Check --companion and that it is running. Calls will retry.", error)

    def prepare(self, model: Capabilities, can_detect: bool) -> frozenset[Feature]:
        """Returns its offer for this model. A child is started if it is needed."""
        spec = self._spec
        offer = frozenset[Feature]() if not spec else self._remote if spec.url else spec.offer(model)
        share = companion_share(model, offer, can_detect)
        if self._described.get(model.name) != (described := _described(model, share, is_off=not spec)):
            self._described[model.name] = described
            log.info("calls to %s %s", model.name, described)
        if spec and spec.socket:
            ask_for(spec.socket, share)
        return offer

    def check(self, companion: Capabilities, share: frozenset[Feature]) -> None:
        """Raises `LinkError` for a child that is about to be restarted with more stages."""
        assert self._spec
        if self._spec.url:
            self._remote = companion.features
        elif not share <= companion.features:
            raise LinkError("companion", "it is loading")


def _described(model: Capabilities, share: frozenset[Feature], is_off: bool) -> str:
    found = {name.replace("_", " "): each for name, each in abilities(model, share).items()}
    has = [name + " (companion)" * (each.by == "companion") for name, each in found.items() if each.by]
    lacks: dict[str, list[str]] = {}
    for name, each in found.items():
        if not each.by:
            is_for_companion = is_off and each.remedy.startswith("add")
            lacks.setdefault("the companion is off" if is_for_companion else each.remedy, []).append(name)
    missing = "; ".join(f"{', '.join(names)} ({remedy})" for remedy, names in lacks.items())
    return f"have: {', '.join(has) or 'speech alone'}" + f". They lack: {missing}" * bool(missing)
