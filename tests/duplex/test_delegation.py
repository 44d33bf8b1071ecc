"""Tools for a model that has none."""

import pytest
from msgspec.structs import replace

from duplex import Open, Prompt, Tool, ToolCall, Turn
from duplex import effects as fx
from duplex import events as ev
from duplex.config import AutoTools, VoiceDetection
from tests.support.accompanied import SPEECH_ONLY, Accompanied
from tests.support.stepped import DUPLEX, TURN_BASED

TOOLS = {"tools": (Tool("weather"),)}
ASKS_BY_ITSELF = VoiceDetection(responds=False, interrupts=False)


def with_tools(model=DUPLEX, **settings):
    call = Accompanied(model)
    call(ev.Configure(TOOLS, **settings))
    return call


def give_result(call, then="wait"):
    made = call.all(fx.ToolsIssued)[-1].calls[0]
    call(ev.AddItem(Turn("", "tool", "sunny", tool_call=ToolCall(made.id)), then=then))
    if then == "wait":
        call(ev.Respond())
    return made.id


def test_if_no_tool_is_called_nothing_changes():
    call = with_tools()
    call.say("How are you?")
    call.model_says("Fine.")
    assert call.companion_answers("NONE").task == "choose_tools"
    call.wait(20)
    assert call.spoken == "Fine." and len(call.all(fx.ReplyStarted)) == len(call.all(Open)) == 1
    assert call.all(Open)[0].persona.tools is None and not call.all(fx.Notice)


@pytest.mark.parametrize("auto_tools", [None, AutoTools()])
@pytest.mark.parametrize("model", [DUPLEX, replace(DUPLEX, step_ms=80, endless_speech=True)])
def test_a_call_silences_the_guess_and_its_result_is_spoken_and_learnt(model, auto_tools):
    call = with_tools(model, auto_tools=auto_tools)
    call.say("Is it raining?", then_s=0.2)
    call.model_says("It is probably raining cats and dogs", seconds=9, ends=False)
    call.wait(1)
    asked = call.companion_answers(calls=["weather"])
    call.model_says("and more guesses")
    call.wait(1)
    call_id = give_result(call, "speak" if auto_tools else "wait")
    reported = call.companion_answers("It is sunny.", seconds=1)
    call.wait(7)
    assert [turn.text for turn in asked.history] == ["Is it raining?"]
    assert (reported.task, reported.note, reported.history[-1].text) == ("report_results", call_id, "sunny")
    assert [each.status for each in call.all(fx.ReplyEnded)] == ["cancelled", "completed", "completed"]
    assert "guesses" not in call.spoken and "dogs" not in str(call.transcript)
    assert call.given[-1] == ("assistant", "It is sunny.")


def test_the_model_answers_again_once_the_user_speaks_while_the_tool_runs():
    call = with_tools()
    call.say("Is it raining?")
    call.companion_answers(calls=["weather"])
    call.say("Are you there?")
    call.model_says("Yes.")
    assert call.spoken == "Yes."


def test_a_result_waits_until_what_the_user_has_said_since_is_known():
    call = with_tools()
    call.say("Is it raining?")
    call.companion_answers(calls=["weather"])
    call.transcribes = False
    call.say("Never mind.")
    give_result(call)
    assert not call.prompt
    call.transcribe()
    assert call.companion_answers("NONE").task == "choose_tools"
    assert call.prompt.task == "report_results" and "Never mind." in [
        turn.text for turn in call.prompt.history
    ]


def test_a_request_that_goes_on_after_a_pause_is_read_whole():
    call = with_tools()
    call.say("Is it raining")
    first = call.prompt
    call.transcribes = False
    call.say("in Rome?")
    call.companion_answers(calls=["weather"])
    assert not call.all(fx.ToolsIssued)
    call.transcribe()
    second = call.companion_answers(calls=["weather"])
    assert [len(each.history) for each in (first, second)] == [1, 2] and len(call.all(fx.ToolsIssued)) == 1


@pytest.mark.parametrize("calls", [[], ["weather"]])
def test_a_client_that_asks_by_itself_hears_nothing_before_and_gets_its_metadata_back(calls):
    call = with_tools(turn_detection=ASKS_BY_ITSELF)
    call.say("Is it raining?", then_s=0.2)
    call.model_says("A guess.")
    call.wait(2)
    assert not call.all(fx.ReplyStarted) and not call.prompt
    call(ev.Respond(metadata={"input_item_id": "x"}))
    call.companion_answers(calls=calls)
    call.wait(12)
    (ended,) = call.all(fx.ReplyEnded)
    assert ended.reply.metadata == {"input_item_id": "x"} and call.spoken == ("" if calls else "A guess.")


def test_a_reply_is_not_held_for_ever_for_a_client_that_never_asks():
    call = with_tools(turn_detection=ASKS_BY_ITSELF)
    call.say("Hello.")
    call.model_says("Hi.")
    call.wait(7)
    assert call.spoken == "Hi."


@pytest.mark.parametrize("calls", [[], ["weather"]])
def test_a_turn_based_model_is_asked_only_if_no_tool_is_called(calls):
    call = with_tools(TURN_BASED)
    call.say("Is it raining?")
    assert not call.all(Prompt)
    call.companion_answers(calls=calls)
    assert [each.persona.tools for each in call.all(Prompt)] == ([] if calls else [None])


@pytest.mark.parametrize("trouble", ["dies", "hangs"])
def test_a_turn_is_still_answered_if_the_companion_fails(trouble):
    call = with_tools(TURN_BASED)
    call.say("Is it raining?")
    call.kill_companion() if trouble == "dies" else call.wait(32)
    assert len(call.all(Prompt)) == 1 and "companion_failed" in call.codes(fx.Notice)


def test_a_model_with_tools_keeps_them_and_without_a_language_model_the_flag_is_named():
    own = with_tools(replace(DUPLEX, features=DUPLEX.features | {"tools"}))
    own.say("Is it raining?")
    assert own.all(Open)[0].persona.tools and not own.prompt
    without = Accompanied(offer=SPEECH_ONLY)
    updated, warning = without(ev.Configure(TOOLS))[:2]
    assert isinstance(updated, fx.Updated) and warning.message.endswith("add --llm-url")
