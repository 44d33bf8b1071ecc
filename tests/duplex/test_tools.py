"""Tool calls, a response's own input, the idle timer and partial transcripts, on a stepped clock."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from duplex import Cue, Open, Prompt, Tool, ToolCall, Turn
from duplex import effects as fx
from duplex import events as ev
from duplex.config import VoiceDetection
from duplex.contract import Output, Transcript
from tests.support.media import silence, tone
from tests.support.stepped import TURN_BASED, Stepped

WITH_TOOLS = replace(TURN_BASED, features=TURN_BASED.features | {"tools"})
TOOLS = (Tool("weather"),)


def asked(capabilities=WITH_TOOLS):
    call = Stepped(capabilities)
    call(ev.Configure({"tools": TOOLS}))
    call(ev.AddItem(Turn("question", "user", "Is it raining?")))
    call(ev.Respond())
    return call


def answered(call):
    call(Output(0, tool_calls=(ToolCall("0", "weather", "{}"),), end_of_turn=True))
    (ended,) = call.all(fx.ToolCallEnded)
    call(ev.AddItem(Turn("result", "tool", "sunny", tool_call=ToolCall(ended.call.id))))
    return [("user", None), ("assistant", ended.call), ("tool", ToolCall(ended.call.id))]


def shape_of(history):
    return [(turn.role, turn.tool_call) for turn in history]


@given(st.text(max_size=12), st.integers(1, 9))
def test_interleaved_calls_in_any_pieces_each_end_once_and_whole(city, size):
    call, text = asked(), json.dumps({"city": city, "more": {"a": "}"}})
    call(Output(0, tool_calls=(ToolCall("a", "weather"), ToolCall("b", "time"))))
    for at in range(0, len(text), size):
        call(Output(0, tool_calls=tuple(ToolCall(key, "", text[at : at + size]) for key in "ab")))
    ended = call.all(fx.ToolCallEnded)
    assert [(e.call.name, e.call.arguments, e.complete) for e in ended] == [
        ("weather", text, True),
        ("time", text, True),
    ]
    assert ended[0].call.id != ended[1].call.id and not call.all(fx.MessageStarted)


def test_an_interrupt_keeps_a_whole_call_and_forgets_a_broken_one():
    call = asked()
    call(Output(0, tool_calls=(ToolCall("a", "weather", "{}"), ToolCall("b", "time", '{"zo'))))
    call(ev.Interrupt())
    call(ev.Respond())
    assert [ended.complete for ended in call.all(fx.ToolCallEnded)] == [True, False]
    assert [turn.tool_call.name for turn in call.all(Prompt)[-1].history if turn.tool_call] == ["weather"]


def test_calls_and_results_survive_a_failover():
    call = asked()
    expected = answered(call)
    call(ev.WorkerLost("killed"))
    call(ev.WorkerReady(WITH_TOOLS))
    call(ev.Respond())
    assert shape_of(call.all(Open)[-1].history) == shape_of(call.all(Prompt)[-1].history) == expected
    assert call.all(Open)[-1].persona.tools == TOOLS


def test_calls_and_results_survive_a_rollover():
    small = replace(WITH_TOOLS, context_tokens=200)
    call = asked(small)
    expected = answered(call)
    while "context_rollover" not in call.codes(fx.Notice) and call.now < 30:
        call.stream(silence(1))
    call(ev.WorkerReady(small))
    assert len(call.all(Open)) == 2 and shape_of(call.all(Open)[-1].history) == expected


def test_a_worker_without_tools_never_sees_a_call():
    call = asked()
    answered(call)
    call(ev.WorkerLost("killed"))
    call(ev.WorkerReady(TURN_BASED))
    call(ev.Respond())
    assert shape_of(call.all(Prompt)[-1].history) == [("user", None)]


def test_a_handoff_changes_tools_and_instructions_without_reopening_the_model():
    call = asked()
    answered(call)
    call(ev.Configure({"tools": (Tool("refund"),), "instructions": "You are billing."}))
    call(ev.Respond({"tool_choice": "refund"}))
    persona = call.all(Prompt)[-1].persona
    assert (persona.tools[0].name, persona.instructions, persona.tool_choice) == (
        "refund",
        "You are billing.",
        "refund",
    )
    assert not call.all(fx.Reconnect)


@pytest.mark.parametrize(
    ("given_input", "texts"), [((), []), (("question", Turn("", "user", "Why?")), ["Is it raining?", "Why?"])]
)
def test_input_takes_the_place_of_the_conversation(given_input, texts):
    call = asked()
    call(Output(0, text="No.", end_of_turn=True))
    call(ev.Respond(input=given_input))
    assert [turn.text for turn in call.all(Prompt)[-1].history] == texts


def test_a_response_outside_the_conversation_waits_its_turn_outlives_speech_and_leaves_no_item():
    call = asked()
    call(ev.Respond(speaks=False, in_conversation=False))
    assert len(call.all(Prompt)) == 1 and not call.codes()
    call(Output(0, text="No.", end_of_turn=True))
    call.stream(tone(0.3))
    call(Output(call.all(Prompt)[-1].epoch, text="topic: weather", end_of_turn=True))
    call(ev.Respond())
    assert (call.all(fx.ReplyEnded)[-1].status, call.all(fx.ReplyEnded)[-1].text) == (
        "completed",
        "topic: weather",
    )
    assert [turn.text for turn in call.all(Prompt)[-1].history] == ["Is it raining?", "No."]


def test_the_idle_timer_runs_from_the_end_of_playback():
    call = asked()
    call(ev.Configure(turn_detection=VoiceDetection(idle_ms=3000)))
    call(Output(0, tone(4), 16_000, "No.", end_of_turn=True))
    call.stream(silence(6.9))
    assert not call.all(fx.IdleTimeout)
    call.stream(silence(0.2))
    assert len(call.all(fx.IdleTimeout)) == 1 and "said nothing" in call.all(Prompt)[-1].history[-1].text


def test_the_idle_timer_waits_while_a_tool_runs():
    call = asked()
    call(ev.Configure(turn_detection=VoiceDetection(idle_ms=1000)))
    call(Output(0, tool_calls=(ToolCall("0", "weather", "{}"),), end_of_turn=True))
    call.stream(silence(5))
    assert not call.all(fx.IdleTimeout)


def test_partial_transcripts_give_only_new_words():
    call = Stepped(TURN_BASED)
    call.stream(tone(0.5) + silence(0.2))
    cue = call.all(Cue)[-1]
    for text in ("What is", "What is", "What is the time"):
        call(Transcript(cue.item_id, text, partial_to=cue.end))
    assert [grew.text for grew in call.all(fx.TranscriptGrew)] == ["What is", " the time"]
