"""What really happened in a call, and the invariants of docs/architecture.md as checks on it.

Every text is a numbered token whose prefix says who wrote it. Every word of the model has a sound level of
its own, and every sample of the user's follows from its position, so that anything can be traced.
"""

import itertools
import re
import time
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from duplex import Cue, Open, Prompt, Unit
from duplex.contract import Stop
from duplex.effects import (
    IdleTimeout,
    ItemAdded,
    ItemDeleted,
    Notice,
    ReplyStarted,
    Silenced,
    SpeechStopped,
    Transcribed,
)
from duplex.floor import REPORT_TRIES
from tests.machine.camera import Camera

ROLES = {"usr": "user", "sys": "system", "bak": "system", "wrd": "assistant", "res": "tool"}
WORD_LEVEL, NOISE_LEVEL = 1000, 40
TOOL_TIMEOUT_S = 120


def tokens(text):
    return re.findall(r"\b(?:usr|sys|bak|wrd|res|aside)\d+\b", text)


@dataclass
class Report:
    words: list = field(default_factory=list)
    was_dropped: bool = False  # The model was asked, and said nothing. Or the client was told.


class Judge:
    def __init__(self, model, is_locked):
        self.model, self.is_locked = model, is_locked
        self.faults = []
        self.spoken_words = ""
        self._numbers = itertools.count(1)
        # The user's audio.
        self.sound, self.heard = bytearray(), np.zeros(0, bool)
        self.commits = set()  # Where committed turns must end, or their whole spans.
        self.is_whole = True  # False once a turn may rightly have lost some of its audio.
        self._cued = set()
        self.camera = Camera(self.check)
        # The model's words.
        self.written, self.plays_at, self.silenced, self.unheard = [], {}, set(), set()
        self._played_to = 0.0
        self.sent_is_heard = False  # The client cannot be told to drop what it has been sent.
        self._is_in_reply = self._speaks_on = False  # A model with endless speech cannot be stopped.
        # Tools.
        self.issued, self.closed, self.stored_calls = {}, set(), set()
        self.non_blocking = set()
        self.has_private_tools = False
        self.has_lost_calls = False  # One may have gone into a dead link, and been cancelled there.
        # The companion.
        self.summarised, self.uncaptioned = set(), set()
        self.has_deleted = False  # The summary may then be written anew.
        self.may_be_dropped = set()  # Words of a reply that the client had not asked for yet.
        # Who is owed what.
        self.prompts, self.answered = [], set()
        self.owed_after = None  # A prompt of this number or later must be answered.
        self.reports = {}  # By their notes.
        self.talking_until = 0.0
        self.is_current = True  # False once news may be late, until the call has caught up.

    def token(self, prefix):
        return f"{prefix}{next(self._numbers)}"

    def check(self, holds, fault):
        """The gateway would swallow an exception here, so faults are raised after the step."""
        if not holds:
            self.faults.append(fault)

    awaits_stop, _just_cut, _interrupted_at = False, frozenset(), None
    has_captions, _idle_item, skipped_samples, _epoch = False, None, 0, 0

    # What the steps do.

    def new_sound(self, seconds, is_loud):
        places = np.arange(len(self.heard), len(self.heard) + round(seconds * 16_000))
        sound = (places % 9973 + 8000 if is_loud else places % 47 + 1).astype("<i2").tobytes()
        self.sound += sound
        self.heard = np.concatenate([self.heard, np.zeros(len(places), bool)])
        return sound

    def new_word(self, seconds, prompt):
        word = self.token("wrd")
        self.written.append(word)
        if self._speaks_on:
            self.silenced.add(word)
            self.unheard.add(word)
        self._is_in_reply = True
        if prompt and prompt.note in self.reports:
            self.reports[prompt.note].words.append(word)
        return f" {word}", np.full(round(seconds * 24_000), WORD_LEVEL + int(word[3:]), "<i2").tobytes()

    def new_second_word(self, word, seconds):
        self.written.append(word)
        return f" {word}", np.full(round(seconds * 24_000), WORD_LEVEL + int(word[3:]), "<i2").tobytes()

    def overruled(self, word):
        self.silenced.add(word)
        self.unheard.add(word)

    def was_summarised(self, turns, summary):
        if self.has_deleted and not summary:
            self.summarised.clear()
        self._check_words(turns)
        self.check(not self.summarised & {turn.id for turn in turns}, "14: a turn was summarised twice")

    def owe_reply(self):
        self.owed_after = len(self.prompts)

    def reply_ended(self, prompt, called_tools=False):
        self._is_in_reply = self._speaks_on = False
        if prompt is None or not prompt.speaks:
            return
        self.answered |= {turn.id for turn in prompt.history}
        is_new = self.owed_after is not None and any(
            each is prompt for each in self.prompts[self.owed_after :]
        )
        if is_new and not called_tools:
            self.owed_after = None
        if (report := self.reports.get(prompt.note)) and not report.words:
            report.was_dropped = True

    def interrupted(self):
        now, self.owed_after = time.monotonic(), None
        self._speaks_on = self._is_in_reply and self.model.endless_speech
        self.silenced |= set(self.written)
        unplayed = {word for word in self.written if self.plays_at.get(word, now) >= now}
        self._just_cut, self._interrupted_at = unplayed - self.unheard, now
        self.unheard |= unplayed
        self._played_to = min(self._played_to, now)
        for report in self.reports.values():
            report.words = [word for word in report.words if word not in self.unheard]

    def call_was_closed(self, call_id):
        self.closed.add(call_id)

    def is_overdue(self, call_id):
        return time.monotonic() - self.issued[call_id] > TOOL_TIMEOUT_S - 30

    @property
    def open_calls(self):
        return [each for each in self.issued if each not in self.closed and not self.is_overdue(each)]

    @property
    def is_owed_anything(self):
        return self.reports or self.uncaptioned or self.owed_after is not None

    @property
    def is_playing(self):
        unsent = set(self.written) - self.silenced - self.may_be_dropped - self.plays_at.keys()
        return bool(unsent) or self._played_to > time.monotonic()

    def session_decided(self, effects):
        """No step knows when voice detection will take speech for an interrupt, or for a whole turn."""
        for effect in effects:
            self.camera.session_decided(effect)
            if isinstance(effect, Silenced):
                self._epoch = effect.epoch
                self.interrupted()
            elif isinstance(effect, Notice) and effect.code == "audio_skipped":
                self.skipped_samples += round(effect.skipped_s * 16_000)
                self.camera.excuse()
            elif isinstance(effect, Notice) and effect.code == "report_dropped":
                for note, report in self.reports.items():
                    report.was_dropped |= sum(each.note == note for each in self.prompts) >= REPORT_TRIES
            elif isinstance(effect, ReplyStarted) and effect.reply.is_second_voice:
                if word := (effect.reply.metadata or {}).get("word"):
                    self.new_second_word(word, 0)
                    if effect.reply.epoch < self._epoch:  # It waited behind the speech that was interrupted.
                        self.overruled(word)
                elif not (effect.reply.metadata or {}).get("is_scripted"):
                    self.owed_after = None
            elif isinstance(effect, ItemAdded) and effect.turn.spoken and self.has_captions:
                self.uncaptioned |= {effect.turn.id} - {self._idle_item}
            elif isinstance(effect, IdleTimeout):
                self._idle_item = effect.item_id
            elif isinstance(effect, Transcribed | ItemDeleted):
                self.uncaptioned.discard(effect.item_id)
            elif isinstance(effect, SpeechStopped) and not self.model.duplex:
                self.owe_reply()

    # What the caller is sent.

    def caller_was_sent(self, message):
        self.check(
            not re.search(r"['\" ]nbr\d", str(message)), "11: the caller was sent the second one's text"
        )
        if self.has_private_tools:
            self.check(not re.search(r"quick|slow'|res\d|call_id", str(message)), "7: the caller saw a tool")
        if self.is_locked and "delta" not in message:
            self.check(
                not re.search(r"['\" ]bak\d+", str(message)), "7: the caller saw what its backend wrote"
            )

    def speech_was_sent(self, sound):
        level, starts_at = int.from_bytes(sound[-2:], "little"), max(time.monotonic(), self._played_to)
        self._played_to = starts_at + len(sound) / 48_000
        if level == NOISE_LEVEL and self.model.endless_speech:
            return
        word = f"wrd{level - WORD_LEVEL}"
        self.check(word not in self.silenced, "2: speech followed its interrupt")
        self.check(word in self.written, "4: speech was sent that was not written")
        self.plays_at.setdefault(word, 0 if self.sent_is_heard else starts_at)

    def call_was_issued(self, call_id):
        self.issued.setdefault(call_id, time.monotonic())

    def handle_was_sent(self, said):
        self._check_words(said)
        for word in (word for turn in said for word in tokens(turn.text)):
            self.check(not (self.is_locked and word.startswith("bak")), "7: a handle has the backend's words")
            was_played = self.plays_at.get(word, np.inf) <= time.monotonic()
            self.check(was_played or not word.startswith("wrd"), "4: a handle has words that were not played")

    # What the model is sent.

    def model_got(self, request, link):
        if isinstance(request, Unit):
            self.camera.model_got(request)
        elif isinstance(request, Open | Prompt):
            texts = [request.persona.instructions or "", *(turn.text for turn in request.history)]
            self.check("nbr" not in str(texts), "11: the model got the second caller's text")
        match request:
            case Unit(filler=False):
                sound = np.trim_zeros(np.frombuffer(request.pcm, "<i2"), "b").tobytes()
                start, end = request.start, request.start + len(sound) // 2
                self.check(sound == self.sound[2 * start : 2 * end], "3: a unit has the wrong samples")
                self.check(not link.heard or start >= link.heard[-1][1], "3: units came out of order")
                self.heard[start:end] = True
                link.heard.append((start, end))
            case Cue(kind="committed"):
                link.committed[request.item_id] = request
                self._cued.add(request.item_id)
                self.commits -= {request.end, (request.start, request.end)}
            case Open():
                self._is_in_reply = self._speaks_on = False
                # An opening may be on its way when an interrupt cuts its words. Then the stop must follow it.
                is_crossing = self._interrupted_at == time.monotonic()
                crossed = self._just_cut & {w for turn in request.history for w in tokens(turn.text)}
                self.awaits_stop = is_crossing and bool(crossed)
                self.check_history(request.history, crossed if is_crossing else ())
            case Stop():
                self.awaits_stop = False
            case Prompt():
                self.check(link.prompt is None, "2: a second prompt came during a reply")
                self.prompts.append(request)
                self.check_history(request.history)
                self._check_floor(request)
                self._check_turn_was_heard(request, link)

    def _check_words(self, turns, excused=()):
        for turn in turns:
            for word in tokens(turn.text):
                self.check(ROLES.get(word[:3]) == turn.role, "4: words are in the wrong role")
                self.check(
                    word not in self.unheard or word in excused,
                    "4: a history has words that were never played",
                )

    def check_history(self, history, excused=()):
        self._check_words(history, excused)
        calls = [turn.tool_call.id for turn in history if turn.tool_call and turn.role == "assistant"]
        results = Counter(turn.tool_call.id for turn in history if turn.role == "tool")
        self.stored_calls |= set(calls) - {
            turn.tool_call.id for turn in history if turn.tool_call and turn.tool_call.host
        }
        self.check(results.keys() <= set(calls), "5: a result has no call")
        self.check(max(results.values(), default=0) <= 1, "5: a call has two results")
        if self.is_current:
            self.check(self.closed & set(calls) <= results.keys(), "5: a finished call has no result")

    def _check_floor(self, prompt):
        is_idle = bool(prompt.history) and "said nothing" in prompt.history[-1].text
        if (prompt.note or is_idle) and self.is_current:
            self.check(time.monotonic() >= self.talking_until, "6: the model spoke up over the user")
            self.check(
                set(self.open_calls) <= self.non_blocking, "6: the model spoke up while a tool was open"
            )

    def _check_turn_was_heard(self, prompt, link):
        last = prompt.history[-1] if prompt.history else None
        if (
            self.model.duplex
            or not (last and last.spoken and last.role == "user")
            or last.id in self.answered
        ):
            return
        if last.id not in self._cued:  # It stands for the user's silence.
            return
        cue = link.committed.get(last.id)
        self.check(cue, "8: the worker was asked about a turn that it never got")
        if cue and self.is_whole:
            heard = sum(max(0, min(end, cue.end) - max(start, cue.start)) for start, end in link.heard)
            self.check(heard == cue.end - cue.start, "8: the worker got only part of the turn")

    # When nothing more is going to happen.

    def check_settled(self):
        self.check(self.owed_after is None, "8: a turn was never answered")
        self.check(not self.uncaptioned, "14: a turn got neither a caption nor a failure")
        self.check(not self.commits, "3: a commit did not cover all the audio before it")
        self.check(not self.is_playing, "4: speech was neither sent nor interrupted")
        self.check(
            all(each.words or each.was_dropped for each in self.reports.values()), "6: a report was lost"
        )
        self.reports, self.is_current = {}, True
