"""Turns what happens in a call into records. Only what is named here is stored, so no secret can be."""

import time
from typing import Any

import msgspec
from msgspec import UNSET

from duplex import effects as fx
from duplex import events as ev
from duplex.contract import Done, Output
from duplex.input.slicer import Slice
from duplex.timeline import RATE
from gateway.recording import records
from gateway.recording.archive import Archive
from gateway.recording.records import Control, Event, Record
from gateway.reporting.account import Account


class SpeechClock:
    """When the model speaks, in microphone samples, leaving out the waits that a fast client causes."""

    def __init__(self) -> None:
        self._units: dict[
            int, tuple[int, float]
        ] = {}  # Those that the worker has: their ends, and since when.
        self._done_at = 0.0
        self._cause = 0, time.monotonic()  # The sample that the model is answering, and since when.
        self._is_answering_unit = False

    @property
    def position(self) -> int:
        return self._cause[0] + round((time.monotonic() - self._cause[1]) * RATE)

    def sent(self, unit: Slice) -> None:
        self._units[unit.index] = unit.end, time.monotonic()

    def received(self, event: ev.Event) -> None:
        self._is_answering_unit = False
        if isinstance(event, Output) and event.unit in self._units:
            end, sent_at = self._units[event.unit]
            self._cause, self._is_answering_unit = (end, max(sent_at, self._done_at)), True
        elif isinstance(event, Done):
            # The newest stays, because a model may go on speaking after it has finished with it.
            self._units = {index: unit for index, unit in self._units.items() if index >= event.index}
            self._done_at = time.monotonic()

    def reply_started(self, position: int) -> None:
        if not self._is_answering_unit:
            self._cause = position, time.monotonic()


class Recorder:
    def __init__(self, archive: Archive, account: Account, origin: int = 0) -> None:
        """A call that has moved here is at the sample `origin`, from which its new file counts."""
        self._archive = archive
        self._file = archive.open(account.id)
        self._position = 0
        self._account = account
        self._origin = origin
        self._clock = SpeechClock()

    def received(self, event: ev.Event) -> None:
        self._clock.received(event)
        if isinstance(event, ev.Audio | ev.AudioItem):
            self._position += len(event.pcm) // 2
            self._archive.write(self._file, records.InputAudio(event.pcm), len(event.pcm))
        elif isinstance(event, ev.Frame):
            at = self._position if event.at is None else event.at - self._origin
            self._archive.write(self._file, msgspec.structs.replace(event, at=at), event.byte_count)
        if control := _control(event):
            self._archive.write(self._file, control, len(msgspec.msgpack.encode(control)))

    def observe(self, effect: fx.Effect) -> None:
        if isinstance(effect, Slice):
            self._clock.sent(effect)
        elif isinstance(effect, fx.ReplyStarted):
            self._clock.reply_started(self._origin + self._position)
        elif record := self._record(effect):
            self._archive.write(self._file, record, len(getattr(record, "pcm", b"")))

    def close(self) -> None:
        self._archive.finish(self._file)

    def _record(self, effect: fx.Effect) -> Record | None:
        match effect:
            case fx.Cut():
                return records.Cut(effect.kind, effect.end - self._origin)
            case fx.Speech() if not effect.reply.is_background:
                at = self._clock.position - self._origin
                return records.OutputSpeech(effect.reply.id, effect.pcm, effect.rate, effect.text, at)
            case fx.UnitReport():
                span = {"start": effect.start - self._origin, "end": effect.end - self._origin}
                return msgspec.convert(
                    msgspec.structs.replace(effect, **span), records.Timing, from_attributes=True
                )
            case fx.TurnTimed():
                return Event("turn", effect.fields)
            case fx.Opened(model):
                slicing = {"stack_frames": effect.stack_frames, "image_budget": effect.image_budget}
                account = self._account
                names = {"model_group": account.model, "tenant": account.tenant, "metadata": account.metadata}
                return Event("opened", {"model": model.name, "step_ms": model.step_ms, **slicing, **names})
            case fx.SpeechStarted(item_id, at):
                return Event("speech_started", {"item": item_id, "at": at - self._origin})
            case fx.Transcribed(item_id, text, samples, start):
                span = {"start": start - self._origin, "end": start + samples - self._origin}
                return Event("transcript", {"item": item_id, "text": text, **span})
            case fx.Attached(reply, attachments):
                return Event("payload", {"reply": reply.id, **attachments})
            case fx.ToolCallEnded(item_id, call, complete):
                return Event(
                    "tool_call", {"item": item_id, "tool_call": call.public_fields, "complete": complete}
                )
            case fx.ReplyEnded(reply, status):
                return Event("reply_ended", {"reply": reply.id, "status": status})
            case fx.Silenced():
                return Event("silenced")
            case fx.Notice(code) | fx.Problem(code):
                return Event("warning" if isinstance(effect, fx.Notice) else "error", {"code": code})
            case fx.Ended(reason):
                return Event("ended", {"reason": reason})
        return None


def _control(event: ev.Event) -> Control | None:
    match event:
        case ev.Configure(persona, detection, speaks):
            fields: dict[str, Any] = persona | {"turn_detection": detection, "speaks": speaks}
            return Control("configure", {name: value for name, value in fields.items() if value is not UNSET})
        case ev.Commit():
            return Control("commit", {"answered": event.answered})
        case ev.AudioItem():
            return Control("commit", {"answered": False})
        case ev.ClearInput():
            return Control("clear")
        case ev.AddItem(turn):
            call = {"tool_call": turn.tool_call.public_fields} if turn.tool_call else {}
            return Control("item", {"role": turn.role, "text": turn.text, "images": turn.images, **call})
        case ev.DeleteItem(item_id):
            return Control("delete", {"item": item_id})
        case ev.Respond(persona, speaks):
            placed: dict[str, Any] = {"input": event.input, "in_conversation": event.in_conversation}
            placed |= (
                {"say": event.say, "audio": event.audio, "rate": event.rate} if event.is_scripted else {}
            )
            return Control("respond", persona | {"speaks": speaks, **placed})
        case ev.Interrupt(reason):
            return Control("interrupt", {"reason": reason})
        case ev.Played(item_id, ms, truncate):
            return Control("played", {"item": item_id, "ms": ms, "truncate": truncate})
        case ev.Close():
            return Control("close")
    return None
