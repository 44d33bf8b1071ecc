"""The state machine can fail: it finds each of these faults."""

import logging

import pytest
from hypothesis import Phase
from msgspec.structs import replace

from duplex.floor import Floor
from duplex.input.user_input import UserInput
from duplex.replies.playback import Playback
from gateway.calls.rights import Rights
from gateway.moves.saved_call import SavedCall
from gateway.prompts.chat_request import ChatRequest
from tests.machine.test_machine import run_machine


def cut_from_saved_calls(cut):
    def plant(patch):
        decode = SavedCall.decode
        patch(SavedCall, "decode", lambda data: cut(saved := decode(data)) or saved)

    return plant


def forget_the_reasons_to_speak(saved):
    saved.state.session.floor = Floor()


def forget_the_rights(saved):
    saved.state.rights = Rights()


def forget_the_reply_under_way(saved):
    if hasattr(saved.dialect, "_response"):
        saved.dialect = replace(saved.dialect, _response=None)


def share_what_was_refused(patch):
    was_taken = ChatRequest.was_taken

    def teach_the_server(request):
        object.__setattr__(request._chat.server, "refused", frozenset(request.refused))
        return was_taken(request)

    patch(ChatRequest, "was_taken", teach_the_server)


FAULTS = {
    "every frame is dropped": (lambda patch: patch(UserInput, "add_frame", lambda *_: None), "12"),
    "Live has no silence": (lambda patch: patch(Playback, "_next_silence_at", lambda _: float("inf")), "4"),
    "a move forgets the reasons to speak": (cut_from_saved_calls(forget_the_reasons_to_speak), "[1689]"),
    "a move forgets the rights": (cut_from_saved_calls(forget_the_rights), "9"),
    "a move forgets the reply under way": (cut_from_saved_calls(forget_the_reply_under_way), "9"),
    "one caller's refusal costs all their tools": (share_what_was_refused, "11"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_machine_finds_it(monkeypatch, caplog, fault):
    caplog.set_level(logging.ERROR, "gateway")
    plant, invariant = FAULTS[fault]
    plant(monkeypatch.setattr)
    with pytest.raises(AssertionError, match=f"^{invariant}: "):
        run_machine(24_000, phases=[Phase.generate])
