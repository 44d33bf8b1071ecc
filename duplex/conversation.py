"""The transcript of a call. The session owns it, so a worker can be replaced without losing any of it."""

from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, field

from msgspec import Struct
from msgspec.structs import replace

from duplex.config import Origin
from duplex.contract import Turn
from duplex.effects import Earlier, ItemAdded
from duplex.errors import Refusal
from duplex.history import fitting, has_words, paired
from duplex.part import Part

MAX_ITEMS = 200
MAX_IMAGES = 4
HISTORY_CHARACTERS = 64_000


class Item(Struct):
    turn: Turn
    origin: Origin
    is_tool: bool = False  # A call or a result, even a call that was never finished.


@dataclass(eq=False)
class Conversation(Part):
    items: list[Item] = field(default_factory=list)
    _count: int = 0

    def new_id(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}_{self._call.id[-8:]}_{self._count}"

    def unused_id(self, wanted: str | None) -> str:
        if wanted and self.get(wanted):
            message = f"an item with the id {wanted!r} exists already"
            raise Refusal("item_create_duplicate_item_id", message, "item.id")
        return wanted or self.new_id("item")

    def add(self, turn: Turn, origin: Origin = "caller", after: str | None = None) -> None:
        """Store an item and tell the client of it."""
        previous_id = self.last_known(self.store(turn, origin, after))
        self._call.effects.append(ItemAdded(turn, previous_id, origin))

    def store(
        self, turn: Turn, origin: Origin, after: str | None = None, is_tool: bool = False
    ) -> str | None:
        """Returns the id of the item before it."""
        place = len(self.items) if after is None else 0 if after == "root" else self._place(after) + 1
        self.items.insert(place, Item(turn, origin, is_tool or bool(turn.tool_call)))
        if turn.images:
            self._forget_old_images()
        if len(self.items) > MAX_ITEMS:
            self._forget_oldest(newest_id=turn.id)
        place = self._place(turn.id)
        return self.items[place - 1].turn.id if place else None

    def get(self, item_id: str) -> Item | None:
        return next((item for item in reversed(self.items) if item.turn.id == item_id), None)

    def require(self, item_id: str, action: str) -> Item:
        if item := self.get(item_id):
            return item
        raise no_such_item(item_id, action)

    def last_known(self, item_id: str | None, hidden: Set[str] = frozenset()) -> str | None:
        """That id, or the nearest before it that an observer has been told of."""
        # A reply that waits behind paced speech has not been announced yet.
        unknown = self._call.playback.unannounced_items | hidden
        earlier = self.items[: self._place(item_id) + 1] if item_id and self.get(item_id) else []
        return next((item.turn.id for item in reversed(earlier) if item.turn.id not in unknown), None)

    def so_far(self) -> Iterator[Earlier]:
        """What the other observers have been told of."""
        tools, previous_id = self._call.tools, None
        untold = self._call.playback.unannounced_items | set(tools.item_ids) - {
            e.item_id for e in tools.issued
        }
        for turn in (item.turn for item in self.items if item.turn.id not in untold):
            yield Earlier(turn, previous_id, any(each.item_id == turn.id for each in tools.issued))
            previous_id = turn.id

    @property
    def tool_item_ids(self) -> set[str]:
        return {item.turn.id for item in self.items if item.is_tool}

    def update(self, item_id: str, **fields: object) -> None:
        if item := self.get(item_id):
            item.turn = replace(item.turn, **fields)

    def history(self, turns: Sequence[Turn] | None = None) -> tuple[Turn, ...]:
        """The conversation, or else those turns, as far as this call's model can read them."""
        call = self._call
        if turns is None:
            turns = fitting(
                [item.turn for item in self.items if not _is_empty(item.turn)], HISTORY_CHARACTERS
            )
        if "tools" not in call.capabilities.features:
            return tuple(turn for turn in turns if not turn.tool_call)
        return tuple(paired(turns, {each.call.id for each in call.tools.issued}))

    def _place(self, item_id: str) -> int:
        for place, item in enumerate(self.items):
            if item.turn.id == item_id:
                return place
        raise no_such_item(item_id)

    def _forget_oldest(self, newest_id: str) -> None:
        call = self._call
        pinned = {newest_id, *call.tools.item_ids, *(reply.ref.item_id for reply in call.playback.audible)}
        # A client that sends its camera as items must not push the words out.
        if empty := next(
            (item for item in self.items if _is_empty(item.turn) and item.turn.id not in pinned), None
        ):
            self.items.remove(empty)
            return
        kept = {
            turn.id for turn in fitting([item.turn for item in self.items], MAX_ITEMS, lambda _: 1, pinned)
        }
        self.items = [item for item in self.items if item.turn.id in kept or item.turn.id == newest_id]

    def _forget_old_images(self) -> None:
        room = MAX_IMAGES
        for item in reversed(self.items):
            if len(images := item.turn.images) > room:
                item.turn = replace(item.turn, images=images[len(images) - room :])
            room = max(0, room - len(images))


def no_such_item(item_id: str, action: str | None = None) -> Refusal:
    code = f"item_{action}_invalid_item_id" if action else "item_not_found"
    return Refusal(code, f"there is no item with the id {item_id!r}", "item_id")


def _is_empty(turn: Turn) -> bool:
    return not (has_words(turn) or turn.images)
