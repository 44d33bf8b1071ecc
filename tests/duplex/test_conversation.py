"""What the conversation keeps and forgets, and a session that is saved."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from duplex import Prompt, Slice, Tool, ToolCall, Turn
from duplex import effects as fx
from duplex import events as ev
from duplex.contract import Output
from duplex.history import NO_RESULT, clipped
from gateway.prompts.chat_request import Chat, ChatRequest, ChatServer
from tests.support.media import level, silence
from tests.support.stepped import TURN_BASED, Stepped, restored

WITH_TOOLS = replace(TURN_BASED, features=TURN_BASED.features | {"tools"})


def exchange(call, question, **answer):
    call(ev.AddItem(Turn("", "user", question)))
    call(ev.Respond())
    call(Output(call.all(Prompt)[-1].epoch, end_of_turn=True, **answer))
    return [turn.text for turn in call.all(Prompt)[-1].history]


def with_open_calls(count):
    call = Stepped(WITH_TOOLS)
    call(ev.Configure({"tools": (Tool("weather"),)}))
    exchange(
        call,
        "Where is it raining?",
        tool_calls=tuple(ToolCall(str(n), "weather", "{}") for n in range(count)),
    )
    return call, [ended.call.id for ended in call.all(fx.ToolCallEnded)]


def result(call_id, text="sunny"):
    return ev.AddItem(Turn("", "tool", text, tool_call=ToolCall(call_id)))


def test_a_full_conversation_forgets_its_oldest_exchanges_and_stores_new_replies():
    call = Stepped(TURN_BASED)
    for number in range(210):
        call(ev.AddItem(Turn("", ("user", "assistant")[number % 2], f"item {number}")))
    exchange(call, "First?", text="One.")
    history = exchange(call, "Second?", text="Two.")
    assert history[-3:] == ["First?", "One.", "Second?"] and history[0] == "item 14"


def test_many_calls_at_once_stay_with_their_question_and_results():
    call, ids = with_open_calls(24)
    for call_id in ids:
        call(result(call_id, "x" * 3000))
    call(ev.Respond())
    assert [turn.role for turn in call.all(Prompt)[-1].history] == [
        "user",
        *["assistant"] * 24,
        *["tool"] * 24,
    ]


@pytest.mark.parametrize(("turns", "kept"), [(25, 50), (150, 198)])
def test_a_system_item_outlasts_turns_and_what_fits_is_kept(turns, kept):
    call = Stepped(TURN_BASED)
    call(ev.AddItem(Turn("", "system", "Never say no.")))
    histories = [exchange(call, f"Question {number}?", text="Yes.") for number in range(turns)]
    assert histories[-1][0] == "Never say no." and len(histories[-1]) in (kept, kept + 2)


def test_a_second_result_is_refused():
    call, (call_id,) = with_open_calls(1)
    call(result(call_id))
    call(result(call_id, "rainy"))
    call(ev.Respond())
    assert call.codes() == ["invalid_tool_call_id"] and call.all(Prompt)[-1].history[-1].text == "sunny"


def test_a_chat_request_ends_with_a_result_that_came_after_a_filler():
    call, (call_id,) = with_open_calls(1)
    call(ev.Respond())
    call(Output(0, text="One moment.", end_of_turn=True))
    call(result(call_id))
    call(ev.Respond())
    prompt = call.all(Prompt)[-1]
    _, filler, answer = ChatRequest(Chat(ChatServer()), prompt.history, prompt.persona).body()["messages"]
    assert (filler["content"], filler["tool_calls"][0]["id"]) == ("One moment.", call_id)
    assert answer == {"role": "tool", "tool_call_id": call_id, "content": "sunny"}


def test_a_call_with_no_result_runs_out_and_a_late_result_still_counts():
    call, (call_id,) = with_open_calls(1)
    call(ev.Tick(), at=121)
    assert NO_RESULT in exchange(call, "Well?", text="No idea.") and call.codes(fx.Notice) == ["tool_timeout"]
    call(result(call_id))
    assert {"sunny", NO_RESULT} & set(exchange(call, "And now?")) == {"sunny"}


@given(
    st.lists(st.tuples(st.sampled_from(["user", "assistant", "system"]), st.integers(1, 90))),
    st.integers(20, 200),
)
def test_a_clipped_history_fits_and_keeps_its_order_and_its_newest_turn(shape, room):
    turns = [Turn(str(place), role, "x" * length) for place, (role, length) in enumerate(shape)]
    kept = clipped(turns, room)
    places = [int(turn.id) for turn in kept]
    assert sum(len(turn.text) for turn in kept) <= room and places == sorted(places)
    assert {int(turn.id) for turn in turns if turn.role != "system"} <= {*range(max(places, default=0) + 1)}


def test_a_saved_call_goes_on_under_another_clock():
    call = Stepped()
    call(ev.Frame(object()), at=5)
    call(ev.Audio(level(7, 0.5)))
    moved = restored(call.session, 1000, lambda _: b"JPEG")
    (unit,) = [effect for effect in moved.handle(ev.Audio(silence(0.5)), 1006) if isinstance(effect, Slice)]
    assert (unit.pcm, unit.base) == (level(7, 0.5) + silence(0.5), b"JPEG")
    assert not [effect for effect in moved.handle(ev.Tick(), 1007) if isinstance(effect, fx.Ended)]
