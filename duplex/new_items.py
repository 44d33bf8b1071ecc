"""What an item that joins or leaves the conversation means for the model and the floor."""

from collections.abc import Iterable

from msgspec.structs import replace

from duplex import effects as fx
from duplex import events as ev
from duplex.abilities import history_room, takes_notes
from duplex.contract import Turn
from duplex.errors import CallError
from duplex.preferences import lacks
from duplex.state import SessionState
from duplex.tools import OpenCall


def add_items(state: SessionState, events: Iterable[ev.AddItem]) -> None:
    for event in events:
        add_item(state, event)


def add_item(state: SessionState, event: ev.AddItem) -> None:
    call, floor, turn, answered = state.call, state.floor, event.turn, None
    model_reads = "text_input" in call.capabilities.features
    if event.say and not model_reads:
        _say_instead(state, event)
        return
    is_typed = bool(turn.text) and turn.role == "user" and not event.is_history
    if is_typed and "text_input" not in call.features:
        raise CallError("unsupported_feature", lacks(call.capabilities, "text_input"), "item.content")
    if turn.role == "tool":
        turn, answered = state.tools.answer(turn)
        if answered and answered.call.host and event.origin != "model":
            raise CallError("invalid_tool_call_id", "the gateway runs that tool itself", "item.call_id")
    turn = replace(turn, id=state.conversation.unused_id(turn.id))
    if answered and answered.call.host:  # The client is shown it as a part of the call's own item.
        state.conversation.store(turn, event.origin)
    else:
        state.conversation.add(turn, event.origin, event.after)
    if event.is_open and turn.tool_call:
        state.tools.adopt(turn.id, turn.tool_call)
    floor.new_input()
    if turn.text or turn.tool_call:
        floor.client_acted(has_written=True)
    if turn.tool_call and turn.role == "tool":
        state.tools.close(turn.tool_call.id)
    if is_typed:
        floor.user_said_something()
        state.delegation.turn_added(has_text=model_reads, is_spoken=False)
    if answered:
        _result_added(state, answered, event.then)
    elif turn.role == "system":
        _note_added(state, turn, event.then)
    elif turn.text and not (turn.tool_call or model_reads):
        if not history_room(call.capabilities):
            call.emit(*[fx.Unsupported("memory", call.lacks("memory"))] * (not is_typed))
        elif call.profile.speaks_by_itself:
            state.dispatcher.add_news("a new item")
    # Clients with no video event send their camera as image items.
    for image in turn.images if "image_input" not in call.capabilities.features else ():
        state.user.add_frame(ev.Frame(image, byte_count=len(image)))


def delete_item(state: SessionState, item_id: str) -> None:
    item = state.conversation.require(item_id, "delete")
    if item.turn.is_rule and _learns_by_reopening(state):
        state.dispatcher.add_news("a deleted system item")
    state.memory.forget(item)
    state.conversation.delete(item_id)
    state.tools.cancel([each for each in state.tools.issued if each.item_id == item_id])


def _say_instead(state: SessionState, event: ev.AddItem) -> None:
    call = state.call
    call.emit(fx.ItemTaken(event.turn))
    if "set_sentences" in call.features:
        state.floor.add("remark", ev.Respond(say=event.say, origin=event.origin))
    else:
        call.emit(fx.Unsupported("set_sentences", call.lacks("set_sentences")))


def _result_added(state: SessionState, answered: OpenCall, then: ev.AfterResult) -> None:
    state.floor.add_result(answered.call.id)
    if then == "cut_in" and not answered.blocks:
        state.replies.interrupt("barge_in")
    if then != "wait":
        state.floor.add("result" if answered.blocks or then == "cut_in" else "late_result")


def _note_added(state: SessionState, note: Turn, then: ev.AfterResult) -> None:
    call, conversation = state.call, state.conversation
    if not takes_notes(call.capabilities):
        call.emit(*[fx.Unsupported("notes", call.lacks("notes"))] * bool(note.text))
    elif note.is_rule and _learns_by_reopening(state):
        state.dispatcher.add_news("a system item")
        characters = sum(len(item.turn.text) for item in conversation.items if item.turn.is_rule)
        if characters > (room := history_room(call.capabilities)):
            call.emit(
                fx.Unsupported("notes", f"this model gets only the newest {room} characters of system items")
            )
    is_greeting = then == "greet" and not (conversation.last_said or state.turn.is_speaking)
    if "text_input" in call.features and (then == "speak" or is_greeting):
        state.floor.add("remark")


def _learns_by_reopening(state: SessionState) -> bool:
    model = state.call.capabilities
    return takes_notes(model) and (model.duplex or "text_input" not in model.features)
