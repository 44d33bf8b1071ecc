"""A reply's life, from its prompt or first output to its end. It is the same for every kind of model."""

from typing import TYPE_CHECKING

from msgspec.structs import replace

from duplex import effects as fx
from duplex.contract import CHARACTERS_PER_TOKEN, Output, Persona, Prompt
from duplex.events import Respond
from duplex.preferences import changed_persona
from duplex.replies.reply import Reply

if TYPE_CHECKING:
    from duplex.state import CallState


def prompt(call: "CallState", request: Respond) -> None:
    persona, unsupported = changed_persona(call.config.whole_persona, request.persona, call.capabilities)
    call.effects.extend(unsupported)
    given = None
    if request.input is not None:  # An item that was deleted while the request waited is left out.
        stored = {item.turn.id: item.turn for item in call.conversation.items}
        given = list(
            filter(None, (stored.get(each) if isinstance(each, str) else each for each in request.input))
        )
    history = call.conversation.history(given)
    reply = call.playback.active
    if request.in_conversation:
        call.stopwatch.start_request()
    if call.profile.marks_replies and not reply:
        characters = len(persona.instructions or "") + sum(len(turn.text) for turn in history)
        reply = begin(call, request, persona, -(-characters // CHARACTERS_PER_TOKEN))
    item_id = reply.ref.item_id if reply else ""
    call.dispatcher.add(Prompt(history, persona, _speaks(call, request), note=request.note, item_id=item_id))


def begin(call: "CallState", request: Respond, persona: Persona, input_tokens: int) -> Reply:
    reply_id, speaks = call.conversation.new_id("resp"), _speaks(call, request)
    ref = fx.ReplyRef(
        reply_id, call.playback.epoch, speaks, request.metadata, request.in_conversation, request.origin
    )
    return call.playback.begin(ref, input_tokens, may_call_tools=bool(persona.tools))


def take_output(call: "CallState", output: Output) -> None:
    if not call.profile.marks_replies:
        for found in call.finder.feed(output):
            _write(call, found)
    elif output.epoch == call.playback.epoch:
        _write(call, output)


def _write(call: "CallState", output: Output) -> None:
    reply, dispatcher = call.playback.active, call.dispatcher
    if output.unit is not None and dispatcher.has_prompt and call.profile.marks_replies:
        output = replace(output, end_of_turn=False)  # What `listen` yields cannot end a prompted reply.
    if output.has_content:
        dispatcher.spoke(output.unit)
        reply = reply or begin(call, Respond(), call.config.persona, dispatcher.context_tokens)
    if reply:
        call.playback.write(reply, output)
        for piece in output.tool_calls:
            call.tools.write(reply, piece)
        reply.is_truncated |= output.truncated
        if output.end_of_turn and reply.is_truncated:
            end(call, "incomplete", "max_output_tokens")
        elif output.end_of_turn:
            end(call, "completed")
    if output.end_of_turn:
        dispatcher.replied()


def interrupt(call: "CallState", reason: str) -> None:
    """Where an interrupt takes effect: the epoch rises, playback is cut, and the worker is stopped."""
    playback = call.playback
    stops_model = not (playback.active and playback.active.ref.is_background)
    playback.epoch += stops_model
    call.stopwatch.stop("interrupted")
    playback.silence(reason)
    call.finder.mute()
    if stops_model:
        end(call, "cancelled", reason)
        call.dispatcher.stop()
    if call.config.auto_tools:
        call.tools.cancel([each for each in call.tools.issued if each.blocks])
    call.floor.interrupted()
    playback.end_turn(interrupted=True)


def abandon(call: "CallState", status: fx.ReplyStatus, reason: str) -> None:
    """Stop the model's work on the reply. What it has written plays on."""
    call.playback.epoch += 1
    call.finder.mute()
    end(call, status, reason)
    call.dispatcher.stop()


def end(call: "CallState", status: fx.ReplyStatus, reason: str | None = None) -> None:
    floor, asked = call.floor, call.dispatcher.prompt
    if reply := call.playback.active:
        call.tools.reply_ended(reply, complete=status == "completed")
        call.playback.end(reply, status, reason)
        floor.answered_early = status == "completed" and not (asked or floor.reply_is_owed)
        if asked and reply.ref.in_conversation and status != "cancelled":
            call.turn.answered({turn.id for turn in asked.history})
    floor.reply_is_owed = False
    call.user.stop_waiting()


def _speaks(call: "CallState", request: Respond) -> bool:
    return call.config.speaks if request.speaks is None else request.speaks
