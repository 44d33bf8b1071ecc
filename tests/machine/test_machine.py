"""Tries the features of a call together, in orders that nobody has thought of.

`MACHINE_STEPS=200000` makes a longer run, and `MACHINE_SEED` another one. A new feature is one more `@step`.
"""

import logging
import os
import sys
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from duplex import ToolCall
from duplex.contract import Failure, Output
from duplex.floor import MAX_REASONS
from gateway.access.credentials import Terms
from gateway.base.worker_spec import parse_spec
from tests.machine.chat_worker import ChatWorker
from tests.machine.clients import DIALECTS, TOOLS, SideChannel
from tests.machine.companion import OFFERS, CompanionWorker, McpServer
from tests.machine.judge import Judge, Report, tokens
from tests.machine.models import CONTEXT_TOKENS, MODELS, Worker
from tests.machine.neighbour import BAD_TOOL, Neighbour
from tests.machine.world import KEY, Archive, World

STEPS = int(os.environ.get("MACHINE_STEPS", 24_000))
STEPS_PER_CALL = 40
sides = st.sampled_from(["caller", "backend"])
MCP_NAMES = ("home__read", "home__write")


class Options(NamedTuple):
    dialect: str
    model: str
    detection: str | None
    interrupts: bool
    prompts_when_idle: bool
    max_ahead_ms: int | None
    is_locked: bool
    has_backend: bool
    backend_tools: bool
    companion: str | None
    has_mcp: bool
    responds: bool
    opens_slowly: bool
    is_recorded: bool


options = st.builds(
    Options,
    st.sampled_from(list(DIALECTS)),
    st.sampled_from(list(MODELS)),
    st.sampled_from([None, "server_vad", "semantic_vad"]),
    st.booleans(),
    st.booleans(),
    st.sampled_from([None, 400]),
    st.booleans(),
    st.booleans(),
    st.booleans(),
    st.sampled_from([None, *OFFERS]),
    st.sampled_from([False, False, True]),
    st.sampled_from([True, True, False]),
    st.booleans(),
    st.booleans(),
)


def step(when=lambda self: True, **strategies):
    """A rule that is drawn only while the call goes on and `when` holds."""
    return lambda method: precondition(lambda self: self.is_live and when(self))(rule(**strategies)(method))


def can(name, *more):
    """Whether the caller, or also one of the other sides named, is connected and has that method."""
    return lambda self: any(self.able(side, name) for side in ("caller", *more))


def may_speak(self):
    link = self.worker.link
    return (
        link and not self.worker.is_stalled and (link.prompt or (self.model.duplex and link.unit is not None))
    )


class CallMachine(RuleBasedStateMachine):
    steps_taken = 0
    world = neighbour = None

    @initialize(options=options)
    def start(self, options):
        self.options, self.model = options, MODELS[options.model]
        self.judge = Judge(self.model, options.is_locked)
        self.worker = (ChatWorker if options.model == "real chat link" else Worker)(self.model, self.judge)
        self.worker.opens_slowly = options.opens_slowly and self.model.step_ms < 1000
        spare = Worker(self.model, Judge(self.model, False))
        self.companion = options.companion and CompanionWorker(options.companion, self.judge)
        self.mcp = options.has_mcp and McpServer(self.judge)
        self.judge.has_captions = bool(self.companion) and "transcription" not in self.model.features
        self.archive = Archive() if options.is_recorded else None
        self.world = World(
            lambda url: self.worker if "main" in url else spare,
            self.judge.session_decided,
            self.companion,
            self.mcp,
            self.archive,
        )
        self.instructions = self.judge.token("bak") if options.is_locked else None
        session = {"instructions": self.instructions, "tools": [{"name": name} for name in TOOLS]}
        terms = Terms(locked=options.is_locked, backend_tools=options.has_backend and options.backend_tools)
        self.judge.has_private_tools = terms.backend_tools
        token = KEY if terms == Terms() else self.world.secret(session, terms)
        self.caller, self.backend = DIALECTS[options.dialect](self.world, self.judge, token, options), None
        self.caller.open()
        self.world.wait()
        self.call = self.world.registry.calls[self.caller.call_id]
        self.detects = (
            bool(options.detection) if getattr(self.caller, "sets_detection", True) else not self.model.duplex
        )
        self.rule = None  # The newest system item.
        self.is_news_owed = False
        # Audio that came at once. After a gap that means a stall, for which Live leaves out as much silence.
        self.burst_s = 0
        self.begun = self.has_called = False  # The last prompts whose replies have content, and tool calls.
        self.committed_to, self.kills, self.deleted = 0, 0, set()
        self.disturbed_at, self.may_end = None, False
        if options.has_backend:
            self.backend = SideChannel(self.world, self.judge, KEY, options, is_caller=False)
            self.backend.join(self.caller.call_id)
            self.world.wait()

    @property
    def is_live(self):
        return not self.call.ended.is_set()

    @property
    def can_read(self):
        return "text_input" in self.model.features or self.options.companion == "full"

    def able(self, side, name):
        client = getattr(self, side)
        return (
            client
            and client.socket.is_open
            and client.socket.reading.is_set()
            and getattr(client, name, None)
        )

    def client(self, side, name):
        return getattr(
            self, side if self.able(side, name) else "caller" if self.able("caller", name) else "backend"
        )

    def flush(self, seconds=0.001):
        """Lets the gateway read all that it has been sent. It may be waiting for the worker."""
        self.world.wait(seconds)
        deadline = self.world.now + 45
        while self.is_live and any(
            each.socket.is_open and not each.socket.inbox.empty()
            for each in (self.caller, self.backend)
            if each
        ):
            assert self.world.now < deadline, "8: an open socket is not read"
            self.worker.stall(False)
            self.world.wait(0.1)

    @property
    def has_caught_up(self):
        clients = filter(None, (self.caller, self.backend))
        return bool(
            self.worker.link
            and not self.worker.is_stalled
            and all(each.socket.is_open and each.socket.reading.is_set() for each in clients)
            and self.call.session.state.dispatcher.idle
        )

    def disturb(self):
        """From here on, news may be late. After some seconds of that, the call may rightly end."""
        self.judge.is_current, self.disturbed_at = False, self.disturbed_at or self.world.now

    # The user.

    @step(can("audio"), seconds=st.sampled_from([0.3, 0.9, 1.8]), words=st.sampled_from(["Why?", "Yeah."]))
    def speak(self, seconds, words):
        self.judge.spoken_words = words
        self.send_sound(seconds, is_loud=True)
        if self.detects or not self.model.duplex:
            self.judge.talking_until = self.world.now + 1

    @step(can("audio"), seconds=st.sampled_from([0.2, 0.7, 2.5]))
    def pause(self, seconds):
        self.judge.talking_until *= not self.detects
        self.send_sound(seconds, is_loud=False)

    @step(can("audio"), stalls=st.sampled_from([None, "model", "network"]))
    def stream_in_real_time(self, stalls):
        self.judge.talking_until *= not self.detects
        self.burst_s += 1.9 * (stalls == "network")
        for tenth in range(45):
            is_stalled = stalls if 20 <= tenth < 38 else None
            if stalls == "model":
                self.disturb()
                self.worker.stall(bool(is_stalled))
            for _ in range(0 if is_stalled == "network" else 19 if (stalls, tenth) == ("network", 38) else 1):
                self.caller.audio(self.judge.new_sound(0.1, is_loud=False))
            self.world.wait(0.1)

    def send_sound(self, seconds, is_loud):
        self.burst_s += seconds
        for _ in range(round(seconds * 10)):
            self.caller.audio(self.judge.new_sound(0.1, is_loud))
        self.worker.stall(self.worker.is_stalled and seconds < 1)
        self.flush()

    @step(can("mute"))
    def speak_while_muted(self):
        self.caller.mute(True)
        self.caller.audio(sound := self.judge.new_sound(0.9, is_loud=True))
        self.judge.sound[-len(sound) :], self.judge.heard[-len(sound) // 2 :] = bytes(len(sound)), True
        self.judge.is_whole, self.judge.talking_until = False, 0
        self.caller.mute(False)

    @step(lambda self: can("comment")(self) and not self.options.is_locked)
    def comment(self):
        if self.judge.talking_until < self.world.now and self.call.session.state.turn.state == "quiet":
            self.request(self.caller, lambda: self.caller.comment("Good news."))
        else:
            self.caller.comment("Good news.")

    @step(can("show"), speaks=st.booleans())
    def show(self, speaks):
        self.caller.show(self.judge.camera.new_frame(len(self.judge.heard)))
        if speaks and self.able("caller", "audio"):
            self.pause(2.5)

    @step(can("commit", "backend"), side=sides, asks=st.booleans())
    def commit(self, side, asks):
        client, judge, end = self.client(side, "commit"), self.judge, len(self.judge.heard)
        judge.talking_until = 0
        if end > self.committed_to and not self.detects and not self.model.duplex:
            judge.commits.add(end)
        self.committed_to = end
        judge.is_whole &= not self.detects  # Of a long silence, only the end is kept for another worker.
        client.commit()
        if asks and hasattr(client, "respond"):
            self.request(client, client.respond)

    @step(can("clear", "backend"), side=sides)
    def clear(self, side):
        self.judge.talking_until, self.committed_to = 0, len(self.judge.heard)
        self.judge.heard[-16_000:] = True
        self.judge.camera.excuse()
        self.judge.is_whole = False
        self.client(side, "clear").clear()

    @step(can("add_audio"))
    def add_audio_item(self):
        start, has_buffer = len(self.judge.heard), len(self.judge.heard) > self.committed_to
        self.caller.add_audio(self.judge.token("usr"), self.judge.new_sound(0.5, is_loud=True))
        if not self.model.duplex:
            self.judge.commits.add((start, len(self.judge.heard)))
        self.committed_to = len(self.judge.heard)
        if has_buffer and not self.detects and not self.model.duplex:
            self.judge.talking_until = 0
            self.judge.commits.add(start)
            self.caller.commit()

    @step(lambda self: can("ask", "backend")(self) and "text_input" in self.model.features, side=sides)
    def ask(self, side):
        client, question = self.client(side, "ask"), self.judge.token("usr")
        if client.goes_on_after_tools and self.options.interrupts:
            self.judge.interrupted()
        is_next = not self.call.session.state.floor.owes_client  # Otherwise an earlier request goes first.
        prompts = self.request(client, lambda: client.ask(question))
        for prompt in prompts if self.judge.is_current and is_next else ():
            found = {word for turn in prompt.history for word in tokens(turn.text)}
            assert question in found, "8: the question is not in its prompt"
            assert {self.rule} - {None} <= found, "7: a system item was lost"
            assert prompt.persona.instructions == self.instructions, "1: the settings are not the last ones"

    def request(self, client, send):
        """Returns the prompts that follow at once."""
        self.flush()
        count, errors = len(self.judge.prompts), len(getattr(client, "errors", ()))
        send()
        self.flush()
        is_refused = len(getattr(client, "errors", ())) > errors
        if not is_refused and not self.model.duplex:
            self.judge.owed_after = count
        return [prompt for prompt in self.judge.prompts[count:] if prompt.speaks and not is_refused]

    @step(can("add", "backend"), side=sides, count=st.sampled_from([1, 7]))
    def add_items(self, side, count):
        for _ in range(count if "text_input" in self.model.features else 0):
            self.client(side, "add").add("user", self.judge.token("usr"))

    @step(lambda self: can("add_twice")(self) and "text_input" in self.model.features)
    def send_an_event_again(self):
        self.caller.add_twice(self.judge.token("usr"))
        self.flush()
        assert "item_create_duplicate_item_id" not in self.caller.errors, "8: an event counted twice"

    @step(can("add", "backend"), side=sides)
    def give_rule(self, side):
        client = self.client(side, "add")
        text = self.judge.token("sys" if client.is_caller else "bak")
        client.add("system", text)
        if not (client.is_caller and self.options.is_locked):
            self.rule, self.is_news_owed = text, True

    @step(
        lambda self: self.able("caller", "delete") and (self.rule or self.caller.items),
        place=st.integers(0, 3),
    )
    def read_and_delete(self, place):
        items = [*filter(None, [self.rule and self.rule.upper()]), *reversed(self.caller.items)]
        item_id = items[place % len(items)]
        self.caller.retrieve(item_id)
        self.caller.delete(item_id)
        self.deleted.add(item_id)
        self.judge.has_deleted = True
        if call_id := self.caller.call_of_item.get(item_id):
            self.judge.call_was_closed(call_id)
        if item_id.lower() == self.rule and not self.options.is_locked:
            self.rule = None

    @step(can("respond_aside", "backend"), side=sides)
    def respond_aside(self, side):
        self.client(side, "respond_aside").respond_aside()

    @step(can("interrupt", "backend"), side=sides)
    def interrupt(self, side):
        self.worker.stall(False)
        self.flush()
        self.judge.interrupted()
        self.client(side, "interrupt").interrupt()

    @step(
        lambda self: any(
            self.able(side, "answer") and getattr(self, side).calls for side in ("caller", "backend")
        ),
        side=sides,
        times=st.sampled_from([1, 1, 2]),
        scheduling=st.sampled_from([None, "WHEN_IDLE", "INTERRUPT"]),
    )
    def answer_tool(self, side="caller", times=1, scheduling=None):
        able = [getattr(self, each) for each in (side, "caller", "backend") if self.able(each, "answer")]
        client = next(each for each in able if each.calls)
        call_id = next(iter(client.calls))
        was_open = call_id in self.judge.open_calls
        for each in filter(None, (self.caller, self.backend)):
            each.calls.pop(call_id, None)
        self.judge.call_was_closed(call_id)

        def send():
            for _ in range(times):
                client.answer(call_id, self.judge.token("res"), scheduling)
            if not client.calls and not client.goes_on_after_tools:
                client.respond()

        if client.calls or not was_open or not client.is_caller:
            send()
        else:
            self.request(client, send)

    @step(can("pace"), max_ahead_ms=st.sampled_from([None, 400]))
    def pace(self, max_ahead_ms):
        self.caller.pace(max_ahead_ms)

    @step(can("update"), name=st.sampled_from(["instructions", "max_output_tokens"]))
    def change_a_setting(self, name):
        caller, judge = self.caller, self.judge
        value = judge.token("sys") if name == "instructions" else 100 + len(judge.heard) % 1000
        self.flush()
        told = len(caller.errors + caller.warnings)
        caller.update(**{name: value})
        self.flush()
        if name == "instructions" and not self.options.is_locked:
            self.instructions = value
        if len(caller.errors + caller.warnings) > told or not judge.is_current:
            return
        assert getattr(self.call.session.config.persona, name) == value, "10: a setting was ignored"
        self.is_news_owed = True

    @step(lambda self: can("add")(self) and not self.can_read and self.judge.is_current)
    def type_to_a_model_that_cannot_read(self):
        if hasattr(self.caller, "errors"):  # Gemini's protocol has no error event.
            errors = len(self.caller.errors)
            self.caller.add("user", self.judge.token("usr"))
            self.flush()
            assert len(self.caller.errors) > errors, "10: a message was ignored"

    @step(tool=st.sampled_from(["quick", BAD_TOOL]))
    def let_a_second_caller_talk(self, tool):
        self.neighbour = self.neighbour or Neighbour(self.world, self.judge)
        self.neighbour.talk(tool)

    @step(can("ask_for_model"))
    def ask_for_another_model(self):
        self.caller.ask_for_model("other")

    @step(can("open_badly"), fault=st.sampled_from(["tools", "NaN", 1e30]))
    def open_another_call_badly(self, fault):
        socket = self.caller.open_badly(fault)
        self.world.wait(0.1)
        slots = self.world.busy_slots() - self.world.spare_slots() - bool(self.neighbour)
        assert (socket.close_code, slots) == (1008, 1), "1: a bad setup was not refused"

    # The second voice, and the tools that the gateway runs.

    @step(can("have_said", "backend"), side=sides, brings_audio=st.booleans())
    def have_a_sentence_spoken(self, side, brings_audio):
        self.client(side, "have_said").have_said(self.judge.token("wrd") if brings_audio else None)

    @step(
        lambda self: self.options.companion == "full" and (self.backend or hasattr(self.caller, "answer")),
        names=st.lists(st.sampled_from([*TOOLS, *MCP_NAMES]), min_size=1, max_size=2),
    )
    def ask_for_something_that_needs_tools(self, names):
        self.companion.wanted_tools = names
        if self.able("caller", "audio"):
            self.speak(0.9, "Why?")
            self.pause(2.5)

    @step(lambda self: self.approver, is_approved=st.booleans())
    def approve(self, is_approved=True):
        self.mcp.approvals += is_approved
        self.approver.approve(is_approved)

    @property
    def approver(self):
        sides = (side for side in ("caller", "backend") if self.able(side, "approve"))
        return next((getattr(self, side) for side in sides if getattr(self, side).approvals), None)

    @step(lambda self: self.companion, state=st.sampled_from(["is_dead", "is_stalled"]))
    def kill_or_stall_companion_or_undo_that(self, state):
        self.companion.change(**{state: not getattr(self.companion, state)})

    # The model.

    @step(may_speak, seconds=st.sampled_from([0.1, 1, 6]), ends=st.booleans())
    def say(self, seconds=0.1, ends=True):
        link, self.begun = self.worker.link, self.worker.link.prompt
        if link.prompt and not link.prompt.speaks:
            link.output(text=self.judge.token("aside"))
            if ends:
                self.finish()
            return
        is_announced = self.judge.is_current and not self.judge.is_playing and self.able("caller", "retrieve")
        text, sound = self.judge.new_word(seconds, link.prompt)
        state = self.call.session.state
        if not link.prompt and (state.playback.has_second_voice or state.floor.is_model_silenced):
            if not state.playback.active or state.playback.active.ref.is_second_voice:
                self.judge.overruled(text.strip())
                is_announced, ends = False, True
        elif state.replies._held.is_holding:
            self.judge.may_be_dropped.add(text.strip())
            ends = True
        link.output(text=text, pcm=sound)
        self.flush()
        reply = is_announced and self.caller.reply
        if ends:
            self.finish()
        if reply and f"item_{reply}" not in self.deleted:
            errors = len(self.caller.errors)
            self.caller.retrieve(f"item_{reply}")
            self.flush()
            assert len(self.caller.errors) == errors, "4: a reply was not stored"

    @step(
        lambda self: may_speak(self) and self.worker.link.prompt and self.worker.link.prompt.persona.tools,
        names=st.lists(st.sampled_from([*TOOLS, *MCP_NAMES]), min_size=1, max_size=3),
        is_whole=st.booleans(),
    )
    def call_tools(self, names, is_whole):
        arguments = "{}" if is_whole else '{"city":'
        names = [
            name for name in names if name in [tool.name for tool in self.worker.link.prompt.persona.tools]
        ]
        if names and self.worker.link.prompt.speaks and (self.backend or hasattr(self.caller, "answer")):
            self.worker.link.output(
                tool_calls=tuple(ToolCall(self.judge.token("id"), n, arguments) for n in names)
            )
            self.begun = self.has_called = self.worker.link.prompt
            if is_whole:
                self.finish()

    @step(may_speak)
    def finish(self):
        link = self.worker.link
        link.output(end_of_turn=True)
        waits_for_results = self.has_called is link.prompt and self.caller.goes_on_after_tools
        self.judge.reply_ended(link.prompt, called_tools=waits_for_results)
        link.prompt = None

    @step(lambda self: may_speak(self) and self.worker.link.prompt)
    def fail_reply(self):
        link = self.worker.link
        self.judge.reply_ended(link.prompt)
        link.answer(Failure("upstream_refused", "no", link.epoch))

    @step(lambda self: self.worker.link and self.worker.link.epoch and not self.model.endless_speech)
    def say_something_stale(self):
        self.worker.link.answer(Output(self.worker.link.epoch - 1, b"\1\1" * 100, text="stale"))

    @step(
        lambda self: (
            self.worker.link
            and self.worker.link.is_open
            and not self.model.duplex
            and not self.worker.is_stalled
            and len(self.judge.reports) < MAX_REASONS  # Beyond that, the client is warned.
        )
    )
    def speak_up(self):
        self.judge.reports[note := self.judge.token("note")] = Report()
        self.worker.link.answer(Output(self.worker.link.epoch, speak_up=note))

    # Trouble.

    @step(seconds=st.sampled_from([0.3, 1.5, 4]))
    def wait(self, seconds):
        self.world.wait(seconds)

    @step()
    def stall_worker(self):
        self.disturb()
        self.worker.stall(not self.worker.is_stalled)
        self.may_end |= self.model.step_ms < 1000  # A live model that is silent for 3 s is given up.

    @step(lambda self: self.worker.link)
    def kill_worker(self):
        self.disturb()
        link, judge = self.worker.link, self.judge
        self.worker.stall(False)
        self.flush()
        if link.prompt and link.prompt is self.begun:  # A reply that breaks off is not asked for again.
            judge.reply_ended(link.prompt)
        self.kills += 1
        self.may_end |= self.kills >= 3
        link.kill()
        self.world.wait(1.5)

    @step(lambda self: self.worker.link)
    def drain_worker(self):
        """The same scripted worker stands for the one that takes its place."""
        self.disturb()
        workers = self.world.registry.pool.workers
        workers.replace([parse_spec(f"ws://main-{self.judge.token('')}?model=main"), *workers.specs[1:]])

    @step(lambda self: self.worker.link)
    def fill_context(self):
        self.disturb()
        self.judge.is_whole, self.worker.link.context_tokens = False, CONTEXT_TOKENS - 20

    @step(lambda self: self.caller.socket.is_open)
    def stall_caller(self):
        self.disturb()
        reading = self.caller.socket.reading
        reading.clear() if reading.is_set() else reading.set()

    @step(
        lambda self: self.caller.socket.is_open and getattr(self.caller, "resume", None),
        is_noticed=st.booleans(),
    )
    def drop(self, is_noticed):
        self.disturb()
        self.judge.has_lost_calls |= self.caller.goes_on_after_tools
        self.caller.socket.cut(is_noticed)

    @step(lambda self: getattr(self.caller, "resume", None), count=st.sampled_from([1, 2]))
    def resume(self, count=1):
        self.disturb()
        for _ in range(count):
            self.caller.socket.cut(noticed=False)
            self.caller.resume()
        if hasattr(self.caller, "resume_with") and not self.options.is_locked:  # Its new setup has none.
            self.instructions = None
        self.flush(0.01)

    @step(lambda self: getattr(self.caller, "resume_with", None))
    def resume_with_instructions(self):
        self.caller.socket.cut(noticed=False)
        self.caller.resume_with(text := self.judge.token("sys"))
        self.instructions = self.instructions if self.options.is_locked else text

    @step(lambda self: getattr(self.caller, "resume", None) and self.call.admitted)
    def move_to_another_gateway(self):
        self.disturb()
        self.worker.stall(False)
        self.caller.socket.reading.set()
        self.flush()
        link, judge = self.worker.link, self.judge
        if link and link.prompt and link.prompt is self.begun:
            judge.reply_ended(link.prompt)
        moving = self.world.move(self.call.id)
        while not moving.done():
            self.world.wait(0.1)
        self.world.wait(0.1)
        self.call = self.world.registry.calls.get(self.call.id, self.call)
        if self.is_live:
            self.resume()
            if self.backend:
                self.backend.join(self.call.id)
                self.flush()
                self.backend.endings = self.caller.endings | self.backend.endings  # It was away for some.

    @step()
    def save_and_restore(self):
        self.world.session.fork()

    # The checks.

    @rule()
    def settle(self):
        """End all trouble, and answer everything, until nothing more is owed."""
        self.worker.stall(False)
        self.caller.socket.reading.set()
        if self.companion:
            self.companion.change(is_dead=False, is_stalled=False, wanted_tools=[], answers_silence=False)
        self.flush()
        if self.is_live and self.caller.socket.is_cut:
            self.resume()
        quiet_s, deadline = 0, self.world.now + 100
        while self.is_live and quiet_s < self.settles_in_s and self.world.now < deadline:
            is_idle_prompt = may_speak(self) and "said nothing" in str(self.worker.link.prompt)
            if any(self.able(side, "answer") and getattr(self, side).calls for side in ("caller", "backend")):
                self.answer_tool()
                quiet_s = 0
            elif self.approver:
                self.approve()
                quiet_s = 0
            elif may_speak(self) and (self.worker.link.prompt or not quiet_s):
                self.finish() if is_idle_prompt or not self.worker.link.prompt else self.say()
                quiet_s *= bool(is_idle_prompt)
            self.flush(0.5)
            quiet_s = 0 if self.judge.is_playing else quiet_s + 0.5
        self.burst_s = 0
        if self.is_live:
            self.judge.check_settled()
            self.disturbed_at = None
            self.check_clients()
            self.check_news()
        if self.companion:
            self.companion.change(answers_silence=True)
        self.check()

    @property
    def settles_in_s(self):
        quiet_s = 17 if self.awaits_answers else 7 if self.judge.is_owed_anything else 2.5
        return quiet_s if self.is_streaming else quiet_s + self.burst_s

    @property
    def is_streaming(self):
        return self.world.now - getattr(self.caller, "streamed_at", self.world.now) < 0.3

    @property
    def awaits_answers(self):
        return any(each.awaited for each in (self.caller, self.backend) if each)

    def check_news(self):
        """A quiet duplex model learns of notes and settings by being opened again."""
        if not (self.model.duplex and self.is_news_owed):
            return
        self.is_news_owed, wanted = False, self.call.session.config.persona.instructions
        for _ in range(40):
            opening = self.worker.link and self.worker.link.opening
            notes = {turn.text for turn in opening.history} if opening else set()
            if not self.is_live or (
                opening and opening.persona.instructions == wanted and {self.rule} - {None} <= notes
            ):
                return
            if may_speak(self):
                self.finish()
            self.flush(1)
        assert self.call.session.state.tools.are_awaited, "10: a note or a setting never reached the model"

    def check_clients(self):
        caller, backend = self.caller, self.backend
        assert not caller.awaited and not (backend and backend.awaited), "1: a request got no answer"
        assert self.is_streaming, "4: Live's audio stopped"
        assert caller.socket.is_open, "8: the newest socket does not have the call"
        assert all(each.close_code or each.is_cut for each in caller.sockets[:-1]), "8: two sockets are open"
        if hasattr(caller, "answer") and not self.judge.has_lost_calls:
            assert self.judge.stored_calls <= self.judge.issued.keys(), "5: a stored call was never issued"
        for reply, status in caller.endings.items() if backend else ():
            assert backend.endings[reply] == status, "2: observers saw different endings"

    @invariant()
    def check(self):
        CallMachine.steps_taken += 1
        self.flush()
        assert not self.judge.faults, self.judge.faults[0]
        assert not self.judge.awaits_stop, "4: a model was opened with words that had been cut"
        self.judge.is_current |= self.has_caught_up
        self.may_end |= self.disturbed_at is not None and self.world.now - self.disturbed_at > 9
        assert self.is_live or self.may_end, "1: the call ended without cause"

    def teardown(self):
        if not self.world:
            return
        try:
            if not sys.exception():
                self.finish_call()
        finally:
            self.world.close()

    def finish_call(self):
        self.settle()
        if self.is_live:
            self.may_end = True
            self.caller.close()
            for _ in range(20):
                if self.is_live and may_speak(self):
                    self.finish()
                self.flush(1 if self.is_live else 0.001)
            assert self.caller.socket.close_code == 1000, "1: the call did not close"
            assert (~self.judge.heard).sum() <= self.judge.skipped_samples, (
                "3: some audio never reached the model"
            )
            if self.archive:
                recorded = self.archive.audio[self.caller.call_id]
                assert recorded == self.judge.sound, "15: the recording does not have the call's audio"
            self.judge.camera.check_seen(len(self.judge.heard))
            assert not self.judge.faults, self.judge.faults[0]
        if self.neighbour:
            self.neighbour.close()
        self.world.wait(0.5)
        assert not self.world.busy_slots(), "1: an ended call holds a slot"


def run_machine(steps, **options):
    chosen = settings(
        max_examples=steps // STEPS_PER_CALL,
        stateful_step_count=STEPS_PER_CALL,
        derandomize=False,
        suppress_health_check=list(HealthCheck),
        report_multiple_bugs=False,
        **options,
    )
    run_state_machine_as_test(seed(int(os.environ.get("MACHINE_SEED", 0)))(CallMachine), settings=chosen)


@pytest.mark.timeout(max(180, STEPS // 40))  # Only against a hang. A busy machine takes over 10 ms a step.
def test_the_invariants_hold_in_any_order_of_steps(caplog):
    caplog.set_level(logging.ERROR, "gateway")
    run_machine(STEPS)
    print(f"{CallMachine.steps_taken} steps")
