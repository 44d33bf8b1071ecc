"""Has the companion fold the oldest turns, and a few frames, into the call's running summary.

That happens well before the turns outgrow the model's room, so the summary is ready when it is needed.
"""

from collections.abc import Set
from dataclasses import dataclass, field
from typing import Any

from duplex.abilities import history_room
from duplex.companion.link import CompanionLink
from duplex.context import Context
from duplex.contract import CHARACTERS_PER_TOKEN, Persona, Prompt, Summary
from duplex.conversation import MAX_ITEMS, SUMMARY_START, Conversation, Item
from duplex.history import clipped
from duplex.input.slicer import Slice
from duplex.timeline import RATE

MAX_SUMMARY = 1500  # In characters, and never more than half of the model's room.
# When the turns take the first share of the room that is left, they are summarised down to the second.
FULL_SHARE, KEPT_SHARE = 0.6, 0.3
MAX_BATCH = 4000  # In characters, so that one request fits a small context.
MIN_GAP_S = 10
TIMEOUT_S = 300
FRAME_EVERY, MAX_FRAMES = 12 * RATE, 4


@dataclass(eq=False)
class Memory:
    _frames: list[Any] = field(default_factory=list)
    _next_frame_at: int = 0
    _asked_at: float | None = None
    _asked_to: float | None = None  # The number of the last item in the request.
    _asked_frames: int = 0
    _is_outdated: bool = False  # The request holds an item that has since been deleted.
    _next_at: float = 0.0

    def attach(self, call: Context, conversation: Conversation, link: CompanionLink) -> None:
        self._call, self._conversation, self._link = call, conversation, link

    @property
    def hung(self) -> bool:
        return self._asked_at is not None and self._call.now - self._asked_at > TIMEOUT_S

    def see(self, unit: Slice) -> None:
        if (
            unit.base is not None
            and "summaries" in self._call.companion
            and unit.start >= self._next_frame_at
        ):
            self._next_frame_at = unit.start + FRAME_EVERY
            # While the companion is behind, the newest frame takes the last place.
            self._frames[self._asked_frames + MAX_FRAMES - 1 :] = [unit.base]

    def send_due(self, unfinished: Set[str]) -> None:
        """`unfinished` has the ids of items whose text may still change."""
        call, link = self._call, self._link
        if "summaries" not in call.companion or not link.is_up or call.closing:
            return
        if self._asked_at is not None or call.now < self._next_at:
            return
        batch = self._oldest(unfinished)
        if not batch and len(self._frames) < MAX_FRAMES:
            return
        for picture in self._frames:
            link.send_unit(picture=picture)
        self._asked_at, self._asked_frames, self._is_outdated = call.now, len(self._frames), False
        self._asked_to = batch[-1].number if batch else None
        said = clipped([item.turn for item in batch if item.turn.text and not item.is_tool], 2 * MAX_BATCH)
        limit = Persona(max_output_tokens=self._size // CHARACTERS_PER_TOKEN)
        link.send(Prompt(tuple(said), limit, False, link.epoch, self._conversation.summary, task="summarise"))

    def summarised(self, answer: Summary) -> None:
        if self._asked_at is not None and not (answer.failure or self._is_outdated):
            self._conversation.summarise(answer.text[: self._size], self._asked_to)
            del self._frames[: self._asked_frames]
        self.link_closed()

    def forget(self, item: Item) -> None:
        """A deleted item must not live on in the summary, so that is written again from the other turns."""
        if item.turn.role == "system":
            return
        if item.number <= self._conversation.summarised_to:
            self._conversation.summarise("", -1)
            self._is_outdated = True
        elif self._asked_to is not None and item.number <= self._asked_to:
            self._is_outdated = True

    def link_closed(self) -> None:
        if self._asked_at is not None:
            self._asked_at, self._asked_frames, self._next_at = None, 0, self._call.now + MIN_GAP_S
            del self._frames[:-MAX_FRAMES]

    @property
    def _size(self) -> int:
        return min(MAX_SUMMARY, history_room(self._call.capabilities) // 2)

    def _oldest(self, unfinished: Set[str]) -> list[Item]:
        items = self._conversation.unsummarised()
        room = max(1, history_room(self._call.capabilities) - self._size - len(SUMMARY_START))
        # The conversation keeps only so many items, however short they are.
        shares = [max(0 if item.is_tool else len(item.turn.text) / room, 1 / MAX_ITEMS) for item in items]
        left, characters, count = sum(shares), 0, 0
        if left < FULL_SHARE:
            return []
        for item, share in zip(items[:-2], shares, strict=False):  # The last exchange stays as it was said.
            characters += len(item.turn.text)
            if left < KEPT_SHARE or item.turn.id in unfinished or (count and characters > MAX_BATCH):
                break
            left, count = left - share, count + 1
        while count and items[count].turn.role == "tool":  # A result stays with its call.
            count -= 1
        return items[:count]
