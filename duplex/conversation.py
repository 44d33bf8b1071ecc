"""The transcript of a call. The session owns it, so a worker can be replaced without losing any of it."""

import heapq
from bisect import bisect_right, insort
from collections.abc import Iterator, Set
from dataclasses import dataclass, field
from operator import attrgetter

from msgspec import Struct
from msgspec.structs import replace

from duplex.abilities import HISTORY_CHARACTERS
from duplex.config import Origin
from duplex.context import Context
from duplex.contract import ToolCall, Turn
from duplex.effects import Earlier, ItemAdded, ItemDeleted
from duplex.errors import CallError
from duplex.history import fitting, has_text

MAX_ITEMS = 200
MAX_IMAGES = 4
# Turns that have left the conversation are kept for the call's transcript: over 24 hours of speech.
MAX_ARCHIVED_CHARACTERS = 2_000_000
TURN_CHARACTERS = 30  # What a turn counts for besides its text.
SUMMARY_START = "(A summary of the conversation before this point, not something just said) "

_NUMBER = attrgetter("number")


class Item(Struct):
    turn: Turn
    origin: Origin
    number: float  # It keeps the item's place once the items around it have been archived.
    is_tool: bool = False  # A call or a result, even a call that was never finished.
    host: str = ""  # Of a tool that the gateway runs.
    is_announced: bool = False  # A reply that waits behind paced speech has not been.


@dataclass(eq=False)
class Conversation:
    items: list[Item] = field(default_factory=list)
    is_cut: bool = False  # The archive was full, so turns are missing from `whole`.
    summary: str = ""
    summarised_to: float = -1  # The number of the last item that the summary stands for.
    _summaries: int = 0
    _archive: list[Item] = field(default_factory=list)
    _archived_characters: int = 0
    _stored: int = 0
    _count: int = 0
    _newest_id: str = ""

    def attach(self, call: Context) -> None:
        self._call = call

    def new_id(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}_{self._call.id[-8:]}_{self._count}"

    def unused_id(self, wanted: str | None) -> str:
        if wanted and self.get(wanted):
            message = f"an item with the id {wanted!r} exists already"
            raise CallError("item_create_duplicate_item_id", message, "item.id")
        return wanted or self.new_id("item")

    def add(self, turn: Turn, origin: Origin = "caller", after: str | None = None) -> None:
        """Store an item and tell the client of it."""
        previous_id = self.last_known(self.store(turn, origin, after))
        self.announce(turn.id)
        self._call.emit(ItemAdded(turn, previous_id, origin))

    def store(
        self, turn: Turn, origin: Origin, after: str | None = None, call: ToolCall | None = None
    ) -> str | None:
        """Returns the id of the item before it. `call` is the tool call that the item is to become."""
        place = len(self.items) if after is None else 0 if after == "root" else self._place(after) + 1
        self._stored += 1
        number = float(self._stored)
        if place < len(self.items):
            following = self.items[place].number
            number = (following + (self.items[place - 1].number if place else following - 1)) / 2
        self.items.insert(
            place, Item(turn, origin, number, bool(call or turn.tool_call), call.host if call else "")
        )
        if turn.images:
            self._forget_old_images()
        self._newest_id = turn.id
        return self.items[place - 1].turn.id if place else None

    @property
    def mark(self) -> int:
        """For `before_replies_since`."""
        return self._stored

    def before_replies_since(self, mark: int) -> str | None:
        """The `after` that puts an item before the replies that have begun since `mark` was read."""
        for place, item in enumerate(self.items):
            if item.number > max(mark, self.summarised_to) and item.origin == "model":
                return self.items[place - 1].turn.id if place else "root"
        return None

    def announce(self, item_id: str) -> None:
        if item := self.get(item_id):
            item.is_announced = True

    def delete(self, item_id: str) -> None:
        self.items.remove(item := self.require(item_id, "delete"))
        self._call.emit(ItemDeleted(item_id, item.origin))

    def get(self, item_id: str) -> Item | None:
        return next((item for item in reversed(self.items) if item.turn.id == item_id), None)

    def require(self, item_id: str, action: str) -> Item:
        if item := self.get(item_id):
            return item
        raise no_such_item(item_id, action)

    def last_known(self, item_id: str | None, hidden: Set[str] = frozenset()) -> str | None:
        """That id, or the nearest before it that an observer has been told of."""
        earlier = self.items[: self._place(item_id) + 1] if item_id and self.get(item_id) else []
        known = (item.turn.id for item in reversed(earlier) if item.is_announced)
        return next((each for each in known if each not in hidden), None)

    def so_far(self, open_calls: Set[str], unfinished_calls: Set[str]) -> Iterator[Earlier]:
        """What the other observers have been told of. Tool calls are given by their items' ids."""
        previous_id = None
        for turn in (item.turn for item in self.items if item.is_announced):
            if turn.id not in unfinished_calls:
                yield Earlier(turn, previous_id, turn.id in open_calls)
                previous_id = turn.id

    @property
    def is_full(self) -> bool:
        return len(self.items) > MAX_ITEMS

    @property
    def tool_item_ids(self) -> set[str]:
        return {item.turn.id for item in self.items if item.is_tool}

    def update(self, item_id: str, **fields: object) -> None:
        if item := self.get(item_id):
            item.turn = replace(item.turn, **fields)

    @property
    def last_said(self) -> Turn | None:
        turns = (item.turn for item in reversed(self.items))
        return next((turn for turn in turns if turn.role != "system" and has_text(turn)), None)

    def recent(self) -> list[Turn]:
        """The summary comes first. It is made of the caller's words, so it is never a system turn."""
        fresh = (i.turn for i in self.items if i.number > self.summarised_to or i.turn.is_rule)
        return self.summary_turns + fitting(
            [turn for turn in fresh if not _is_empty(turn)], HISTORY_CHARACTERS
        )

    @property
    def summary_turns(self) -> list[Turn]:
        return [Turn(f"summary_{self._summaries}", "user", SUMMARY_START + self.summary)] * bool(self.summary)

    def unsummarised(self) -> list[Item]:
        archived = self._archive[bisect_right(self._archive, self.summarised_to, key=_NUMBER) :]
        items = heapq.merge(archived, self.items, key=_NUMBER)
        return [item for item in items if item.number > self.summarised_to and item.turn.role != "system"]

    def summarise(self, summary: str, up_to: float | None) -> None:
        self._summaries += summary != self.summary
        self.summary, self.summarised_to = summary, self.summarised_to if up_to is None else up_to

    def forget_oldest(self, in_use: Set[str]) -> None:
        pinned = {self._newest_id, *in_use}
        # A client that sends its camera as items must not push the text out.
        for empty in [item for item in self.items if _is_empty(item.turn) and item.turn.id not in pinned]:
            if self.is_full:
                self.items.remove(empty)
        if self.is_full:
            kept = fitting([item.turn for item in self.items], MAX_ITEMS, lambda _: 1, pinned)
            kept_ids = {self._newest_id, *(turn.id for turn in kept)}
            for item in self.items:
                if item.turn.id not in kept_ids:
                    self._add_to_archive(item)
            self.items = [item for item in self.items if item.turn.id in kept_ids]

    def whole(self) -> Iterator[Turn]:
        """With the turns that `forget_oldest` has removed."""
        return (item.turn for item in heapq.merge(self._archive, self.items, key=_NUMBER))

    def _add_to_archive(self, item: Item) -> None:
        made = item.turn.tool_call and replace(item.turn.tool_call, extra=None)
        self._archived_characters += (
            TURN_CHARACTERS + len(item.turn.text) + len(made.arguments if made else "")
        )
        self.is_cut = self._archived_characters > MAX_ARCHIVED_CHARACTERS
        if not self.is_cut:
            insort(
                self._archive, replace(item, turn=replace(item.turn, images=(), tool_call=made)), key=_NUMBER
            )

    def _place(self, item_id: str) -> int:
        for place, item in enumerate(self.items):
            if item.turn.id == item_id:
                return place
        raise no_such_item(item_id)

    def _forget_old_images(self) -> None:
        room = MAX_IMAGES
        for item in reversed(self.items):
            if len(images := item.turn.images) > room:
                item.turn = replace(item.turn, images=images[len(images) - room :])
            room = max(0, room - len(images))


def no_such_item(item_id: str, action: str | None = None) -> CallError:
    code = f"item_{action}_invalid_item_id" if action else "item_not_found"
    return CallError(code, f"there is no item with the id {item_id!r}", "item_id")


def _is_empty(turn: Turn) -> bool:
    return not (has_text(turn) or turn.images)
