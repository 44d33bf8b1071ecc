"""What the client of a locked secret may neither change nor read."""

from collections.abc import Callable

from msgspec import UNSET
from msgspec.structs import replace

from duplex import effects as fx
from duplex import events as ev
from duplex.errors import Refusal

_LOCKED = fx.Unsupported("locked", "this call's settings are locked by its client secret")


class SettingsLock:
    """The whole persona is locked. Turn detection and the modality are locked if the secret sets them."""

    def __init__(self, settings: ev.Configure) -> None:
        self._settings = settings

    def allowed_part(self, event: ev.ClientEvent, warn: Callable[[fx.Unsupported], None]) -> ev.ClientEvent:
        allowed, locked = event, self._settings
        if isinstance(event, ev.AddItem) and event.turn.role == "system":
            raise Refusal("locked", "a call with locked settings takes no system message", "item.role")
        if isinstance(event, ev.Configure):
            allowed = replace(
                event,
                persona={},
                turn_detection=event.turn_detection if locked.turn_detection is UNSET else UNSET,
                speaks=event.speaks if locked.speaks is UNSET else UNSET,
            )
        elif isinstance(event, ev.Respond):
            given = event.input and tuple(
                each for each in event.input if getattr(each, "role", "") != "system"
            )
            allowed = replace(
                event, persona={}, speaks=event.speaks if locked.speaks is UNSET else None, input=given
            )
        if allowed != event:
            warn(_LOCKED)
        return allowed

    def visible_part(self, update: fx.ClientUpdate) -> fx.ClientUpdate:
        if not isinstance(update, fx.Opened | fx.Updated):
            return update
        persona = replace(update.config.persona, instructions=None)
        return replace(update, config=replace(update.config, persona=persona))
