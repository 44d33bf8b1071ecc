"""The items of a call. The session owns them, so a worker can be replaced without losing any."""

from msgspec.structs import replace

from duplex.contract import Turn
from duplex.errors import Refusal

# The oldest are forgotten first.
MAX_ITEMS = 200
MAX_IMAGES = 4
HISTORY_ITEMS = 40
HISTORY_CHARACTERS = 64_000


class Conversation:
    def __init__(self, call_id: str) -> None:
        self._call_id = call_id
        self._count = 0
        self._turns: list[Turn] = []

    def new_id(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}_{self._call_id[-8:]}_{self._count}"

    def add(self, turn: Turn, after: str | None = None) -> str | None:
        """Returns the id of the item before it."""
        if self.get(turn.id):
            raise Refusal("duplicate_item_id", f"an item with the id {turn.id!r} exists already", "item.id")
        place = len(self._turns) if after is None else 0 if after == "root" else self._place(after) + 1
        previous_id = self._turns[place - 1].id if place else None
        self._turns.insert(place, turn)
        del self._turns[:-MAX_ITEMS]
        if turn.images:
            self._forget_old_images()
        return previous_id

    def get(self, item_id: str) -> Turn | None:
        return next((turn for turn in reversed(self._turns) if turn.id == item_id), None)

    def require(self, item_id: str) -> Turn:
        return self._turns[self._place(item_id)]

    def delete(self, item_id: str) -> None:
        del self._turns[self._place(item_id)]

    def set_text(self, item_id: str, text: str) -> None:
        if turn := self.get(item_id):
            self._turns[self._place(item_id)] = replace(turn, text=text)

    def history(self) -> tuple[Turn, ...]:
        said = [turn for turn in self._turns if turn.text or turn.role == "user"][-HISTORY_ITEMS:]
        while len(said) > 1 and sum(len(turn.text) for turn in said) > HISTORY_CHARACTERS:
            del said[0]
        return tuple(said)

    def _place(self, item_id: str) -> int:
        for place, turn in enumerate(self._turns):
            if turn.id == item_id:
                return place
        raise Refusal("item_not_found", f"there is no item with the id {item_id!r}", "item_id")

    def _forget_old_images(self) -> None:
        room = MAX_IMAGES
        for place, turn in reversed(list(enumerate(self._turns))):
            if len(turn.images) > room:
                self._turns[place] = replace(turn, images=turn.images[len(turn.images) - room :])
            room = max(0, room - len(turn.images))
