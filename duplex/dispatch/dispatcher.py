"""Sends a call's requests to its worker in order, and again to the next worker if that one is lost.

When the model's context is nearly full, it is reopened with the recent transcript. That is a rollover. A
duplex model is also reopened to be given news.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec import Struct
from msgspec.structs import replace

from duplex.abilities import history_room
from duplex.context import Context
from duplex.contract import CHARACTERS_PER_TOKEN, Cue, Done, Open, Prompt, Stop, Turn
from duplex.conversation import Conversation
from duplex.dispatch.backlog import IN_FLIGHT_S, Backlog, Entry
from duplex.dispatch.news import News
from duplex.dispatch.present import Present
from duplex.dispatch.reports import Reports
from duplex.effects import Notice, Reconnect, WorkerBack
from duplex.history import clipped, newest_notes
from duplex.input.pace import Pace
from duplex.input.slicer import Slice
from duplex.replies.playback import Playback
from duplex.timeline import RATE
from duplex.tools import Tools

# From this share of its free context on, a model is reopened at the first quiet moment.
ROLLOVER_SHARE = 0.75
# The most of a free context that a turn-based model's open turn may take when it is sent again.
RESENT_SHARE = 0.5
# A model that has heard no more than this, and said nothing, loses nothing by being reopened at once.
BARELY_BEGUN_S = 3
MAX_LOSSES_IN_A_ROW = 3
MAX_UNANSWERED = 8


class Committed(Struct):
    """A turn of the user's. Its audio is kept while another worker could need it."""

    cue: Cue
    awaits_transcript: bool
    awaits_reply: bool = True


@dataclass(eq=False)
class Dispatcher:
    backlog: Backlog = field(default_factory=Backlog)
    connected: bool = False
    changed_at: float = 0.0  # When it last got or lost a worker.
    prompt: Prompt | None = None  # The one that the worker has and has not finished answering.
    context_tokens: int = 0
    busy_until: int | None = None  # The model is busy until it has answered this unit without saying so.
    news: News = field(default_factory=News)
    present: Present = field(default_factory=Present)
    _pace: Pace = field(default_factory=Pace)
    _reports: Reports = field(default_factory=Reports)
    _committed: list[Committed] = field(default_factory=list)
    _memo: str = ""
    _opened: bool = False
    _was_lost: bool = False
    _reopens_now: bool = False
    _sent_units: int = 0
    _force_listen: bool = False
    _fresh_tokens: int = 0
    # False from a rollover until a new unit is answered, so that the same audio cannot cause another.
    _progressed_since_rollover: bool = True
    _answered_at: float = 0.0
    _losses: int = 0
    _suspect_index: int = -1  # The newest unit that a worker had when it was lost.

    def attach(self, call: Context, conversation: Conversation, playback: Playback, tools: Tools) -> None:
        self._call, self._conversation, self._playback, self._tools = call, conversation, playback, tools
        self.news.attach(call)
        self.present.attach(call, self.backlog)

    @property
    def idle(self) -> bool:
        return not self.backlog.waiting and not self.backlog.in_flight

    @property
    def has_prompt(self) -> bool:
        return bool(self.prompt or self.backlog.prompts)

    @property
    def model_is_busy(self) -> bool:
        return self.busy_until is not None

    @property
    def awaits_transcript(self) -> bool:
        return any(each.awaits_transcript for each in self._committed)

    def add(self, request: Slice | Cue | Prompt, in_silence: bool = False) -> None:
        call = self._call
        if (
            isinstance(request, Slice)
            and request.end > request.start
            and (stall_s := self._pace.add(call.now, request.end / RATE))
        ):
            self._playback.make_up_for_stall(stall_s)
            if call.profile.is_live:
                self.present.skip_all()
        self.backlog.add(request, call.now, in_silence)
        if isinstance(request, Cue) and request.kind == "committed" and call.profile.resends_turn:
            committed = Committed(request, "transcription" in call.capabilities.features)
            self._committed = [*self._committed[1 - MAX_UNANSWERED :], committed]

    def transcribed(self, item_id: str) -> Cue | None:
        """Returns the cue that committed that turn."""
        for each in self._committed:
            if each.cue.item_id == item_id:
                each.awaits_transcript = False
                return each.cue
        return None

    def answered(self, item_ids: set[str]) -> None:
        for each in self._committed:
            each.awaits_reply &= each.cue.item_id not in item_ids

    def keep_memo(self, memo: str) -> None:
        self._memo = memo

    def note_busy(self, until_index: int) -> None:
        self.busy_until = until_index

    def flush_reports(self) -> None:
        self._reports.flush(self._call, self.context_tokens)

    def connect(self) -> None:
        if self._was_lost:
            self._call.emit(WorkerBack())
        self.connected, self.changed_at = True, self._call.now
        self._opened = self._reopens_now = self._was_lost = False
        if self._lives_in_present and self.backlog.waiting:
            self.present.skip_stale()
        self.backlog.reset_lag(self._call.now)

    def open(self) -> None:
        """Open the model's session. This is done as late as possible, because it fixes the persona."""
        if self._opened or not self.connected:
            return
        call = self._call
        if self._playback.active:
            self._playback.remember(self._playback.active)
        persona, history = call.for_model(call.config.whole_persona), self._opening_history()
        self.news.opened(history)
        self.present.opened()
        characters = len(persona.instructions or "") + sum(len(turn.text) for turn in history)
        self.context_tokens = self._fresh_tokens = characters // CHARACTERS_PER_TOKEN
        self._opened = True
        call.emit(Open(persona, history, self._memo))

    def reopen_now(self) -> None:
        self._reopens_now = self._opened

    def add_news(self, what: str) -> None:
        if not (self._opened and self.connected):  # The opening that is to come will have it.
            return
        has_barely_begun = self._sent_units <= self._call.profile.steps_in(BARELY_BEGUN_S)
        if has_barely_begun and not self._conversation.last_said and not self._playback.audible:
            self.reopen_now()
        elif not self._reopens_now:
            self.news.add(what)

    def change_worker(self) -> None:
        if self.connected and self._opened:
            self.news.add("another worker", aim="move to")
        elif self.connected:
            self._disconnect(same_slot=True)

    def give_news_if_idle(self) -> None:
        """For a quiet call whose microphone is off, so that no unit is coming."""
        is_due = self.news.is_due or self._reopens_now
        if is_due and self.connected and self._opened and self.idle and not self.prompt:
            self._disconnect(same_slot=True)

    def stop(self) -> None:
        self._force_listen, self.prompt = True, None
        self.backlog.drop_prompts()
        if self.connected and self._opened:
            self._call.emit(Stop(self._playback.epoch))

    def send_due(self, is_quiet: Callable[[], bool]) -> None:
        """Send what the worker has room for."""
        call, backlog = self._call, self.backlog
        if backlog.waiting and self._lives_in_present:
            self.present.skip_stale()
        if (backlog.waiting and not self.present.is_starting) or self._reports.shedding:
            caught_up = backlog.lag_s(call.now) < call.limits.shed_composites_s * 0.6
            self._reports.note_shedding(call, backlog.shed(call.now, call.limits), caught_up, backlog)
        while self.connected and backlog.waiting:
            request = backlog.waiting[0]
            if isinstance(request, Entry):
                if len(backlog.in_flight) >= call.profile.steps_in(
                    self.present.in_flight_s if call.profile.is_live else IN_FLIGHT_S
                ):
                    return
                is_full = not self._reopens_now and self._must_roll_over(request, is_quiet)
                if self._reopens_now or is_full or self._must_give_news(request, is_quiet):
                    if backlog.in_flight:
                        return
                    if not self.prompt:
                        self._reopen(is_full)
                        return
                self._sent_units += 1
            self.open()
            call.emit(self._stamped(backlog.take(call.now, keep=call.profile.resends_turn)))

    def spoke(self, index: int | None) -> None:
        for entry in self.backlog.in_flight:
            entry.spoke |= index == entry.unit.index

    def done(self, done: Done) -> None:
        call = self._call
        self._answered_at = call.now
        if self.present.is_starting:
            if self._lives_in_present and self.backlog.waiting:
                self.present.skip_stale()
            self.backlog.reset_lag(call.now)
        self.present.answered()
        # While a prompt is open, it may still be the request that crashed the last worker.
        if done.index >= self._suspect_index and not self.has_prompt:
            self._losses = 0
        if self.busy_until is not None and done.index >= self.busy_until:
            self.busy_until = None
        for entry in self.backlog.acknowledge(done.index):
            tokens = self._tokens(entry.unit)
            self.context_tokens = done.context_tokens or self.context_tokens + tokens
            self.news.heard(tokens)
            if call.capabilities.sliding_window:
                self.context_tokens = min(
                    self.context_tokens, call.capabilities.context_tokens or self.context_tokens
                )
            if not entry.answered_before:
                self._progressed_since_rollover = True
                self._reports.add(call, entry, done, tokens, bool(self._playback.active))
                if entry.unit.closes_second:
                    self.flush_reports()
            entry.answered_before = True

    def replied(self) -> None:
        if self.prompt:
            self.prompt, self._losses = None, 0

    @property
    def hung_s(self) -> float:
        """For how long the worker has answered nothing, if that is too long."""
        call, in_flight = self._call, self.backlog.in_flight
        silent_s = call.now - max(self._answered_at, in_flight[0].sent_at) if in_flight else 0
        # A live model takes a step for each token of its prompt before it hears anything.
        opening_s = self.present.is_starting * self._fresh_tokens * call.profile.step / RATE
        return (
            silent_s if silent_s > call.limits.worker_timeout_s + opening_s or self.present.has_stalled else 0
        )

    @property
    def overloaded(self) -> bool:
        now, limits, in_flight = self._call.now, self._call.limits, self.backlog.in_flight
        # A worker that has stopped altogether gets the time to be found hung, so that the call fails over.
        has_stopped = bool(in_flight) and now - in_flight[0].sent_at > limits.worker_timeout_s / 2
        allowed_s = limits.max_backlog_s + (limits.worker_timeout_s if has_stopped else 0)
        is_behind = self.backlog.lag_s(now) > allowed_s and not self.present.is_starting
        return is_behind or self.backlog.overflowed(self._call.profile)

    def is_last_loss(self) -> bool:
        """Whether losing this worker too shows that the call's own input crashes every one."""
        return bool(self.backlog.in_flight or self.prompt) and self._losses + 1 >= MAX_LOSSES_IN_A_ROW

    def worker_lost(self, asks_again: bool) -> None:
        in_flight, prompt, self.prompt = self.backlog.in_flight, self.prompt, None
        if in_flight or prompt:
            self._losses += 1
            self._suspect_index = max(self._suspect_index, in_flight[-1].unit.index if in_flight else -1)
        for entry in in_flight if self._losses > 1 else ():
            entry.shed(base_too=True)
        self._was_lost |= self.connected
        self._disconnect(same_slot=False, prompt=prompt if asks_again else None)

    def leave(self, asks_again: bool) -> None:
        """As `worker_lost`, but through no fault of the worker's or the call's."""
        prompt, self.prompt = self.prompt, None
        self._disconnect(same_slot=True, prompt=prompt if asks_again else None)

    def release_input(self, open_turn_from: int) -> None:
        """Keep only what another worker would need, which includes the image that came with a prompt."""
        if self._call.profile.resends_turn:
            starts = [
                each.cue.start for each in self._committed if each.awaits_transcript or each.awaits_reply
            ]
            self.backlog.forget(before=-1 if self.has_prompt else min([open_turn_from, *starts]))

    @property
    def _lives_in_present(self) -> bool:
        return self._call.profile.is_live and self._pace.is_live(self._call.now)

    def _opening_history(self) -> tuple[Turn, ...]:
        """Notes and the summary have room of their own, so that no amount of talk pushes them out."""
        room, summary = history_room(self._call.capabilities), self._conversation.summary_turns
        turns = list(self._tools.paired_history())[len(summary) :]
        if not room:
            return ()
        notes = newest_notes(turns, room) if self._call.profile.speaks_by_itself else []
        said = [turn for turn in turns if not (notes and turn.is_rule)]
        return *notes, *summary, *clipped(said, max(0, room - sum(len(turn.text) for turn in summary)))

    def _must_give_news(self, entry: Entry, is_quiet: Callable[[], bool]) -> bool:
        if not (self.news.is_due and self._opened) or self._call.closing:
            return False
        is_at_rest = entry.in_silence or not self._call.profile.rolls_over_in_silence
        return (is_at_rest and is_quiet()) or (self.news.is_overdue and not self._playback.audible)

    def _reopen(self, is_full: bool) -> None:
        if is_full:
            message = (
                "The model's context was nearly full. It goes on from the instructions and recent transcript."
            )
            self._call.emit(Notice("context_rollover", message))
            if excess := self._too_much_to_resend():
                self.backlog.keep_from(excess[-1].index + 1)
                if excess[-1].end > self.backlog.turn_start:
                    self._call.emit(
                        Notice("turn_too_long", "The start of the turn does not fit the context.")
                    )
            self._progressed_since_rollover = False
        self._disconnect(same_slot=True)

    def _disconnect(self, same_slot: bool, prompt: Prompt | None = None) -> None:
        if self.connected:
            self.connected, self.changed_at = False, self._call.now
        self.busy_until = None
        self.backlog.rewind(prompt)
        self._call.emit(Reconnect(same_slot))

    def _must_roll_over(self, entry: Entry, is_quiet: Callable[[], bool]) -> bool:
        limit = self._call.capabilities.context_tokens
        if limit is None or self._call.capabilities.sliding_window or not self._opened:
            return False
        used = self.context_tokens + sum(self._tokens(each.unit) for each in self.backlog.in_flight)
        if used == self._fresh_tokens:
            return False  # Reopening would gain nothing.
        share = (used - self._fresh_tokens) / max(1, limit - self._fresh_tokens)
        return used + self._tokens(entry.unit) > limit or (
            share >= ROLLOVER_SHARE and is_quiet() and self._at_rest(entry)
        )

    def _at_rest(self, entry: Entry) -> bool:
        """Whether a reopening before this unit would cost the model none of what the user is saying."""
        if self._call.profile.rolls_over_in_silence:
            return entry.in_silence
        return self._progressed_since_rollover and not self._too_much_to_resend()

    def _too_much_to_resend(self) -> list[Slice]:
        """The open turn's oldest units, which a rollover leaves out so that the new context has room."""
        room = ((self._call.capabilities.context_tokens or 0) - self._fresh_tokens) * RESENT_SHARE
        excess = self.backlog.kept
        if not self._progressed_since_rollover:  # The worker counts more tokens than the estimate does.
            return excess[: len(excess) // 2 + 1]
        while excess and (room := room - self._tokens(excess[-1])) >= 0:
            excess.pop()
        return excess

    def _tokens(self, unit: Slice) -> int:
        return self._call.capabilities.tokens_for(unit.image_count)

    def _stamped(self, request: Entry | Cue | Prompt) -> Slice | Cue | Prompt:
        epoch = self._playback.epoch
        if isinstance(request, Prompt):
            request = self._playback.as_heard(request)
            self.prompt = request if self._call.profile.marks_replies else None
        if not isinstance(request, Entry):
            return replace(request, epoch=epoch)
        force_listen, self._force_listen = self._force_listen, False
        return replace(request.unit, epoch=epoch, force_listen=force_listen)
