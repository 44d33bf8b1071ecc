"""The user's turn: when speech becomes one, and when it is over."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from msgspec.structs import replace

from duplex import effects as fx
from duplex.companion.captions import Captions
from duplex.config import Origin, VoiceDetection
from duplex.context import Context
from duplex.contract import Cue, Transcript, Turn
from duplex.conversation import Conversation
from duplex.dispatch.dispatcher import Dispatcher
from duplex.errors import CallError
from duplex.events import AudioItem
from duplex.floor import Floor
from duplex.input import overlap
from duplex.input.loudness import AUDIBLE, loudness
from duplex.input.overlap import Aside
from duplex.input.semantic import Pause
from duplex.input.turn_detector import MAX_TURN_SAMPLES, PAUSE_SAMPLES, Edge, TurnDetector, VoiceMeter
from duplex.input.turn_signals import is_backchannel
from duplex.input.user_input import UserInput
from duplex.replies.lifecycle import Replies
from duplex.replies.playback import Playback
from duplex.replies.stopwatch import Stopwatch
from duplex.timeline import RATE
from duplex.tools import Tools

JUDGED_BYTES = 2 * 9 * RATE  # The 8 s that the turn model takes, and the silence after them.
# Voice detection notices speech late and dates the turn's start back, but never by more than this.
LONGEST_REACH_BACK = 3 * RATE
# A client may stream all the time and commit only now and then, so a hold ends after this long without audio.
HOLD_S = 5
MAX_SKIPPED = 8
# If the client of a duplex model has asked for no voice detection, this finds the turns for its captions.
FOR_CAPTIONS = VoiceDetection(responds=False, interrupts=False)
# Nobody waits for that detection, so it is done in larger and cheaper batches, and not ahead of a unit.
CAPTION_BATCH = RATE // 4

# "held" is push-to-talk: there is no voice detection, and the client has yet to commit what it has sent.
State = Literal["quiet", "undecided", "speaking", "paused", "held"]


@dataclass(eq=False)
class UserTurn:
    state: State = "quiet"
    detector: TurnDetector | None = None
    _start: int = 0
    _item_id: str = ""  # Of the item that detected speech will become.
    _skipped: list[tuple[int, int]] = field(default_factory=list)
    _mark: int = 0  # Where the conversation stood when the speech began.
    _client_committed_to: int = 0
    _held_until: float = 0.0
    _pause: Pause | None = None
    _noticed_at: int = 0
    _resumed_at: int = 0
    _asides: list[Aside] = field(default_factory=list)
    _ducked: fx.Ducked = field(default_factory=lambda: fx.Ducked(soft=False))
    _words_shown: int = 0
    _transcribed_to: int = 0
    _unjudged: bytes = b""
    _recent: bytearray = field(default_factory=bytearray)

    def attach(
        self,
        call: Context,
        conversation: Conversation,
        playback: Playback,
        tools: Tools,
        dispatcher: Dispatcher,
        user: UserInput,
        floor: Floor,
        stopwatch: Stopwatch,
        replies: Replies,
        captions: Captions,
    ) -> None:
        self._call, self._conversation, self._playback, self._tools = call, conversation, playback, tools
        self._dispatcher, self._user, self._floor, self._stopwatch = dispatcher, user, floor, stopwatch
        self._replies, self._captions = replies, captions

    @property
    def is_detected(self) -> bool:
        return self.state in ("undecided", "speaking", "paused")

    @property
    def is_speaking(self) -> bool:
        return self.state != "quiet" or (not self.detector and self._user.is_audible)

    @property
    def is_only_for_captions(self) -> bool:
        """Then neither the model nor the client is told where speech starts and stops."""
        return self.detector is not None and not self._call.config.turn_detection

    @property
    def missing(self) -> int:
        """The fewest further samples that could close a unit or start or end a turn."""
        for_unit = self._user.slicer.missing
        if self._detects_in_batches:
            return min(for_unit, max(1, CAPTION_BATCH - len(self._unjudged) // 2))
        return min(for_unit, self.detector.missing) if self.detector else for_unit

    @property
    def needed_from(self) -> int:
        """The earliest sample of the open turn that a new worker would need."""
        reach = LONGEST_REACH_BACK if self.detector and not self.is_detected else MAX_TURN_SAMPLES
        return min([max(self._start, self._user.position - reach), *(each.start for each in self._asides)])

    def measure_with(self, make_meter: Callable[[], VoiceMeter] | None) -> None:
        self._make_meter = make_meter

    def fit_detector(self) -> None:
        """Call this when the settings or the companion's share have changed."""
        call = self._call
        self._judge_batch()
        options = call.config.turn_detection
        if not options and self._captions.is_on and call.profile.speaks_by_itself:
            options = FOR_CAPTIONS
        self._playback.guard_against_echo(options is not None)
        if options and self.detector:
            self.detector.options = options
        elif options or self.detector:
            position = self._user.position
            self.detector = TurnDetector(options, position, _earliest=position) if options else None
            self._become("quiet")

    # The microphone.

    def add_audio(self, pcm: bytes) -> None:
        self._note_audio()
        if self._detects_in_batches:
            closes_unit = len(pcm) >= 2 * self._user.slicer.missing
            self._unjudged += pcm
            self._hear(pcm)
            if len(self._unjudged) < 2 * CAPTION_BATCH * (1 + closes_unit):
                return
            self._judge_batch()
        else:
            self._judge_batch()
            for edge in self._edges(pcm):
                before = 2 * (edge.at - self._user.position)
                self._hear(pcm[:before])
                pcm = pcm[before:]
                self._on_edge(edge)
            self._hear(pcm)
        if self._captions.is_on:
            self._captions.forget_audio(before=self.needed_from)

    @property
    def _detects_in_batches(self) -> bool:
        return self.is_only_for_captions and not self._playback.has_second_voice

    def _judge_batch(self) -> None:
        pcm, self._unjudged = self._unjudged, b""
        for edge in self._edges(pcm) if pcm else ():
            self._on_edge(edge)

    def _note_audio(self) -> None:
        self._user.note_audio()
        self._floor.new_input()

    def _edges(self, pcm: bytes) -> Iterator[Edge]:
        call = self._call
        if self.detector:
            return self.detector.feed(pcm, self._meter, self._is_echo)
        if not call.profile.speaks_by_itself and (
            self._user.position == self._start or loudness(pcm) > AUDIBLE
        ):
            self.state, self._held_until = "held", call.now + HOLD_S
        return iter(())

    def _hear(self, pcm: bytes) -> None:
        if self.detector and self.detector.options.eagerness:
            self._recent += pcm
            del self._recent[:-JUDGED_BYTES]
        self._user.add_audio(pcm)
        self._check_undecided()

    def _on_edge(self, edge: Edge | None) -> None:
        if not (edge and self.detector):
            return
        call, options = self._call, self.detector.options
        if edge.kind == "started":
            self._item_id, self._start, self._words_shown, self._skipped = (
                self._conversation.new_id("item"),
                edge.start,
                0,
                [],
            )
            self._noticed_at = self._resumed_at = edge.at
            self._mark = self._conversation.mark
            if options.eagerness and options.interrupts and self._may_be_an_aside:
                self._become("undecided")
            else:
                self._begin(edge.end)
        elif edge.kind == "paused":
            self.state = "paused" if self.state == "speaking" else self.state
            self._cue_pause(edge.end)
            self._replies.user_paused()
            if options.eagerness:
                self._pause = Pause(edge.end, self._gets_partial_transcripts, edge.end - self._noticed_at)
                self._weigh(self._pause)
        elif edge.kind == "in_doubt":
            # The turn model is costly, and most pauses within speech are over before this.
            heard = self._recent[2 * (edge.start - edge.at) : 2 * (edge.end - edge.at)]
            call.emit(fx.JudgeTurn(bytes(heard), edge.end))
        elif edge.kind == "resumed":  # What was known of the pause is stale.
            self._resumed_at = edge.at
            if self._pause and self._pause.awaits_model:
                call.emit(fx.DropVerdict())
            self.state, self._pause = "speaking" if self.state == "paused" else self.state, None
        elif self.state == "undecided" and self._pause:
            if self._pause.awaits_transcript:
                self._asides.append(Aside(self._item_id, self._start, edge.end, call.now))
            self.clear()
        else:
            if self.state == "undecided":  # The microphone has stopped in the middle of it.
                self._begin(edge.end)
            self._end(edge.at, edge.end)

    def _check_undecided(self) -> None:
        if self.state != "undecided" or not self.detector:
            if self._asides:
                self._duck()
            return
        position, pause = self._user.position, self._pause
        spoken_to = pause.end - PAUSE_SAMPLES if pause else position - self.detector.silent_samples
        length, unbroken = spoken_to - self._noticed_at, spoken_to - self._resumed_at
        # Once the reply is over, even a "yeah" answers it.
        if overlap.ends_reply(self._call, length, unbroken) or not self._playback.audible:
            self._begin(position)
            if self._pause:
                self._weigh(self._pause)
        self._duck(pauses=length >= overlap.PAUSES_REPLY)

    def _duck(self, pauses: bool = False) -> None:
        """The client is told to play softly. In case it does not, no more is sent while a verdict is due."""
        is_undecided = self.state == "undecided"
        is_in_doubt = any(self._call.now < each.ended_at + overlap.QUIET_S for each in self._asides)
        soft = is_undecided or is_in_doubt
        if (ducked := fx.Ducked(soft, soft and (pauses or self._ducked.paused))) != self._ducked:
            self._ducked = ducked
            self._call.emit(ducked)
        is_in_doubt |= bool(is_undecided and self._pause and self._pause.awaits_transcript)
        self._playback.set_paused(ducked.paused or is_in_doubt)

    def end_speech(self) -> None:
        self._judge_batch()
        self._on_edge(self.detector.stop(self._user.position) if self.detector else None)

    def check_deadlines(self) -> None:
        if self._asides and self._call.now > self._asides[0].ended_at + overlap.TRANSCRIPT_TIMEOUT_S:
            self._take_up(self._asides[0])
        self._duck()
        if self.state == "held" and self._call.now > self._held_until:
            self.state = "quiet"

    # What the client asks for.

    def commit(self) -> None:
        user = self._user
        self._judge_batch()
        if user.position == (
            start := self._client_committed_to if self.is_only_for_captions else self._start
        ):
            raise CallError("input_audio_buffer_commit_empty", "there is no audio to commit")
        user.flush()
        cue = self._commit_microphone(user.position)
        self._tell_model(replace(cue, start=start) if self.is_only_for_captions else cue)
        self.clear()

    def add_audio_item(self, item: AudioItem) -> None:
        """It goes on the timeline, perhaps in the middle of the microphone's turn."""
        self._judge_batch()
        item_id, start = self._conversation.unused_id(item.item_id), self._user.position
        self._note_audio()
        self._user.add_audio(item.pcm)
        self._user.flush()
        end = self._user.position
        if self.detector:
            self.detector.skip(end - start)
        if self._start == start or (self.detector and not self.is_detected):
            self._start = end
        else:
            self._skipped = [*self._skipped[1 - MAX_SKIPPED :], (start, end)]
        self._tell_model(self._commit(Cue("committed", item_id, start, end), item.origin))

    def clear(self) -> None:
        self._judge_batch()
        self._start = self._client_committed_to = self._user.position
        self._skipped = []
        self._become("quiet")
        if self.detector:
            self.detector.reset(self._start)

    # What the worker and the turn model answer.

    def add_partial_transcript(self, transcript: Transcript) -> None:
        call, language = self._call, self._call.config.persona.language or transcript.language
        is_nothing = not transcript.failure and is_backchannel(transcript.text, language)
        for aside in self._asides:
            if (aside.item_id, aside.end) == (transcript.item_id, transcript.partial_to):
                if is_nothing:
                    self._asides.remove(aside)
                    self._duck()
                else:
                    self._take_up(aside)
                return
        if transcript.item_id != self._item_id or not self.is_detected:
            return
        pause = self._pause if self._pause and self._pause.end == transcript.partial_to else None
        if pause:
            pause.transcript, pause.language, pause.awaits_transcript = transcript.text, language, False
        if self.state == "undecided":
            if is_nothing:
                self._duck()
                return
            self._begin(self._user.position)
        # Only words beyond those already shown are sent, because a delta cannot take any back.
        words = transcript.text.split()
        if new := words[self._words_shown :]:
            call.emit(fx.TranscriptGrew(self._item_id, " " * bool(self._words_shown) + " ".join(new)))
            self._words_shown = len(words)
        if pause:
            self._weigh(pause)

    def add_judgement(self, end: int, probability: float | None) -> None:
        if (pause := self._pause) and pause.end == end:
            pause.probability, pause.awaits_model = probability, False
            self._weigh(pause)

    def add_transcript(self, transcript: Transcript) -> None:
        start, end = self._transcribed_to, self._user.position
        item_id, self._transcribed_to = transcript.item_id or self._untranscribed_item(), end
        if cue := self._dispatcher.transcribed(item_id):
            start, end = cue.start, cue.end
        if (item := self._conversation.get(item_id)) and not item.turn.text:
            self._conversation.update(item_id, text=transcript.text)
            self._call.emit(fx.Transcribed(item_id, transcript.text, end - start, start, transcript.failure))

    def _untranscribed_item(self) -> str:
        """For a transcript that the model made unasked: the user's last turn if it has none, or a new one."""
        turns = (item.turn for item in reversed(self._conversation.items[-2:]))  # A reply may have begun.
        last = next((turn for turn in turns if turn.role == "user" and turn.spoken), None)
        if last is None or last.text:
            self._conversation.add(last := Turn(self._conversation.new_id("item"), "user", spoken=True))
        return last.id

    @cached_property
    def _meter(self) -> VoiceMeter:
        """It is not saved, so a restored call starts a new one."""
        assert self._make_meter
        return self._make_meter()

    @property
    def _may_be_an_aside(self) -> bool:
        """A duplex model hears it anyway. For any other, only a transcript can show that nothing is lost."""
        playback = self._playback
        return (
            (self._gets_partial_transcripts or self._call.profile.speaks_by_itself)
            and len(self._asides) < overlap.MAX_ASIDES
            and playback.is_being_heard
            and not overlap.awaits_answer(playback.audible[-1], self._call.now)
        )

    @property
    def _gets_partial_transcripts(self) -> bool:
        return not self._call.profile.pads_units and "partial_transcripts" in self._call.capabilities.features

    def _is_echo(self, window: bytes, samples_ago: int) -> bool:
        guard = self._playback.echo_guard
        return guard is not None and guard.is_echo(window, self._call.now - samples_ago / RATE)

    def _become(self, state: State) -> None:
        self.state, self._pause = state, None if state == "quiet" else self._pause
        self._duck()

    def _begin(self, end: int) -> None:
        call = self._call
        # What the user has just said, and is still in doubt, is the start of this turn.
        self._start, self._asides = min([self._start, *(each.start for each in self._asides)]), []
        self._replies.user_began()
        if self.is_only_for_captions:
            self._become("speaking")
            if self._playback.has_second_voice:  # A duplex model yields by itself, but this voice cannot.
                self._replies.interrupt("turn_detected")
            return
        call.emit(fx.SpeechStarted(self._item_id, self._start))
        if (
            self.detector
            and self.detector.options.interrupts
            and (self._playback.in_turn or self._playback.audible)
        ):
            self._replies.interrupt("turn_detected")
        self._become("paused" if self._pause else "speaking")
        self._dispatcher.add(Cue("started", self._item_id, self._start, end, self._tools.paired_history()))
        self._user.send_snapshot()
        if self._pause and self.detector:  # It is a turn now, so the short wait of an aside no longer holds.
            self.detector.wait(None, self._user.position)

    def _end(self, at: int, end: int) -> None:
        call = self._call
        if self.is_only_for_captions:
            self._commit_microphone(end)
            return
        call.emit(fx.SpeechStopped(self._item_id, at))
        if call.profile.cuts_at_turn_end:
            self._user.flush()
        self._tell_model(self._commit_microphone(end), at - end + PAUSE_SAMPLES * (at > end))
        if self.detector and self.detector.options.responds and not call.profile.speaks_by_itself:
            self._floor.add("turn")

    def _take_up(self, aside: Aside) -> None:
        """It was no backchannel after all. If the user is speaking again, that belongs to the same turn."""
        position, since = self._user.position, self._start
        self._start, end = aside.start, self._asides[-1].end
        if self.state == "undecided":
            self._begin(position)
            return
        self._item_id, self._skipped = aside.item_id, []
        self._begin(end)
        self._end(position, end)
        self._start = since

    def _cue_pause(self, end: int) -> None:
        if not (self._call.profile.pads_units or self.is_only_for_captions):
            self._user.flush()
            self._dispatcher.add(Cue("paused", self._item_id, self._start, end, skipped=tuple(self._skipped)))

    def _weigh(self, pause: Pause) -> None:
        if self.detector and (eagerness := self.detector.options.eagerness):
            wait_ms = overlap.OVER_MS if self.state == "undecided" else pause.wait_ms(eagerness)
            self._on_edge(self.detector.wait(wait_ms, self._user.position))

    def _commit_microphone(self, end: int) -> Cue:
        item_id = self._item_id if self.is_detected else self._conversation.new_id("item")
        start, self._start = self._start, end
        while self._skipped and self._skipped[-1][1] >= end:
            end = min(end, self._skipped.pop()[0])
        # A duplex model may have begun its answer before the turn was known to be over.
        is_overtaken = self.is_detected and self._call.profile.speaks_by_itself
        after = self._conversation.before_replies_since(self._mark) if is_overtaken else None
        cue = Cue("committed", item_id, start, end, skipped=tuple(self._skipped))
        cue = self._commit(cue, "caller", after, has_speech=self.is_detected or not self.is_only_for_captions)
        self._skipped = []
        self._become("quiet")
        return cue

    def _commit(self, cue: Cue, origin: Origin, after: str | None = None, has_speech: bool = True) -> Cue:
        call = self._call
        self._conversation.add(Turn(cue.item_id, "user", spoken=True), origin, after)
        if cue.end - cue.start > MAX_TURN_SAMPLES and call.profile.resends_turn:
            start = cue.end - MAX_TURN_SAMPLES
            skipped = tuple((max(first, start), last) for first, last in cue.skipped if last > start)
            cue = replace(cue, start=start, skipped=skipped)
            message = f"Only the last {MAX_TURN_SAMPLES // RATE} s of the turn count."
            call.emit(fx.Notice("turn_too_long", message))
        if self._captions.is_on and has_speech:
            self._captions.add(cue)
        elif self._captions.is_on:  # A recogniser would hear words in the silence.
            call.emit(fx.Transcribed(cue.item_id, "", cue.end - cue.start, cue.start))
        return cue

    def _tell_model(self, committed: Cue, silence: int = 0) -> None:
        """`silence` is the samples since the user stopped speaking."""
        self._stopwatch.start_turn(committed.item_id, silence / RATE)
        self._dispatcher.add(committed)
