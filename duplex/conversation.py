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
            raise Refusal(
                "item_create_duplicate_item_id", f"an item with the id {turn.id!r} exists already", "item.id"
            )
        place = len(self._turns) if after is None else 0 if after == "root" else self._place(after) + 1
        previous_id = self._turns[place - 1].id if place else None
        self._turns.insert(place, turn)
        if turn.images:
            self._forget_old_images()
        if len(self._turns) > MAX_ITEMS:
            # A client that sends its camera as items must not push the words out.
            self._turns.remove(next((old for old in self._turns if _is_empty(old)), self._turns[0]))
        return previous_id

    def get(self, item_id: str) -> Turn | None:
        return next((turn for turn in reversed(self._turns) if turn.id == item_id), None)

    def require(self, item_id: str, action: str) -> Turn:
        if turn := self.get(item_id):
            return turn
        raise Refusal(
            f"item_{action}_invalid_item_id", f"there is no item with the id {item_id!r}", "item_id"
        )

    def delete(self, item_id: str) -> None:
        del self._turns[self._place(item_id)]

    def update(self, item_id: str, **fields: object) -> None:
        if turn := self.get(item_id):
            self._turns[self._place(item_id)] = replace(turn, **fields)

    @property
    def awaits_tool(self) -> bool:
        """Whether the newest tool call since the user's last words has no result yet."""
        latest = next(
            (
                turn
                for turn in reversed(self._turns)
                if turn.tool_call or (turn.role == "user" and (turn.text or turn.spoken))
            ),
            None,
        )
        return latest is not None and latest.role == "assistant"

    def history(self) -> tuple[Turn, ...]:
        said = [turn for turn in self._turns if not _is_empty(turn)][-HISTORY_ITEMS:]
        # The user's last turn stays, and so do the tool results that follow it, however long they are.
        while sum(len(turn.text) for turn in said) > HISTORY_CHARACTERS and any(
            turn.role == "user" for turn in said[1:]
        ):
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


def _is_empty(turn: Turn) -> bool:
    """The user's speech counts before it is transcribed."""
    return not (turn.text or turn.images or turn.tool_call or (turn.spoken and turn.role == "user"))
