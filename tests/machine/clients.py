"""A client for each dialect. It words the steps, and tells the judge what comes back.

A new dialect is one more class in `DIALECTS`. A step that it has no method for is not drawn.
"""

import base64

import numpy as np

from duplex_codecs import pcm
from gateway.client.dialects import GeminiClientDialect
from gateway.dialects.gemini.handle import Handle
from tests.machine.judge import WORD_LEVEL

TOOLS = ("quick", "slow")
IDLE_MS = 2000


class Client:
    url, headers = "", ()
    goes_on_after_tools = False  # Without being asked to.

    def __init__(self, world, judge, token, options, is_caller=True):
        self.world, self.judge, self.token, self.options, self.is_caller = (
            world,
            judge,
            token,
            options,
            is_caller,
        )
        self.sockets = []
        self.calls = {}  # By id, the names of the tools that it is running.
        self.awaited = set()  # The answers that the gateway still owes it.
        self.endings = {}  # By reply, its status.
        self.call_id = None

    @property
    def socket(self):
        return self.sockets[-1]

    def connect(self, url=None):
        self.sockets.append(
            self.world.connect(url or self.url, self.token, self._tap, self.take, self.headers)
        )

    def _tap(self, message):
        if self.is_caller:
            self.judge.caller_was_sent(message)
            self.tap(message)
        elif self.judge.has_private_tools:
            self.tap(message)


class OpenAI(Client):
    url = "/v1/realtime?model=main&resumable=1"
    resume_url = "/v1/realtime?resume_call=1"
    audio_event, added_event = "response.output_audio.delta", "conversation.item.added"

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.items, self.errors, self.call_of_item = [], [], {}
        self.warnings, self.approvals = [], []
        self._count = self._seq = self._tapped_seq = 0
        self._requests, self.reply = {}, None

    def send(self, type, awaits=None, **fields):
        self._count += 1
        event_id = f"{id(self)}-{self._count}"
        if awaits:
            self._requests[event_id] = awaits
            self.awaited.add(awaits)
        self.socket.write({"type": type, "event_id": event_id, **fields})

    def open(self):
        self.connect()
        self.send("session.update", session=self._session())

    def _session(self):
        source = {"format": {"rate": 16_000}, "turn_detection": self._detection()}
        return {"audio": {"input": source}, **self._behaviour()}

    def _behaviour(self):
        tools = [{"type": "function", "name": name} for name in TOOLS]
        return {"tools": tools, "gateway": {"max_ahead_ms": self.options.max_ahead_ms, "mcp_events": True}}

    def _detection(self):
        options = self.options
        idle = {"idle_timeout_ms": IDLE_MS} if options.prompts_when_idle else {}
        return options.detection and {
            "type": options.detection,
            "interrupt_response": options.interrupts,
            "create_response": options.responds or not self.judge.model.duplex,
            **idle,
        }

    def audio(self, sound):
        self.send("input_audio_buffer.append", audio=sound)

    def show(self, picture):
        self.send("input_video_frame.append", image=picture)

    def commit(self):
        self.send("input_audio_buffer.commit", awaits="committed")

    def clear(self):
        self.send("input_audio_buffer.clear", awaits="cleared")

    def add(self, role, text):
        self._create(text.upper(), type="message", role=role, content=[{"type": "input_text", "text": text}])

    def add_twice(self, text):
        item = {"id": text.upper(), "role": "user", "content": [{"type": "input_text", "text": text}]}
        for seq in [self._count + 1] * 2:
            self.send("conversation.item.create", f"added {item['id']}", item=item, client_event_seq=seq)

    def add_audio(self, item_id, sound):
        self._create(item_id, type="message", role="user", content=[{"type": "input_audio", "audio": sound}])

    def answer(self, call_id, text, scheduling=None):
        self._create(text, type="function_call_output", call_id=call_id, output=text)

    def _create(self, item_id, **item):
        self.send("conversation.item.create", awaits=f"added {item_id}", item={"id": item_id, **item})

    def respond(self, **fields):
        # A duplex model may answer in the reply that it has already begun.
        mark = None if self.judge.model.duplex else f"reply {id(self)} {self._count}"
        self.send("response.create", awaits=mark, response={"metadata": {"mark": mark or ""}, **fields})

    def ask(self, text):
        self.add("user", text)
        self.respond()

    def have_said(self, word=None):
        """With a `word`, it brings its own audio."""
        audio = {"audio": np.full(24_000, WORD_LEVEL + int(word[3:]), "<i2").tobytes()} if word else {}
        metadata = {"mark": f"reply {id(self)} {self._count}", "is_scripted": "yes", "word": word or ""}
        asked = {"metadata": metadata, "gateway": {"say": f" {word or 'Hold on.'}", **audio}}
        self.send("response.create", awaits=metadata["mark"], response=asked)

    def approve(self, is_approved):
        answer = {"approval_request_id": self.approvals.pop(), "approve": is_approved}
        self.send("conversation.item.create", item={"type": "mcp_approval_response", **answer})

    def respond_aside(self):
        self.respond(conversation="none", output_modalities=["text"])

    def retrieve(self, item_id):
        self.send("conversation.item.retrieve", awaits=f"retrieved {item_id}", item_id=item_id)

    def delete(self, item_id):
        self.send("conversation.item.delete", awaits=f"deleted {item_id}", item_id=item_id)

    def interrupt(self):
        self.send("output_audio_buffer.clear")

    def pace(self, max_ahead_ms):
        self.send("session.update", awaits="updated", session={"gateway": {"max_ahead_ms": max_ahead_ms}})

    def update(self, **settings):
        self.send("session.update", awaits="updated", session=settings)

    def ask_for_model(self, name):
        self.send("session.update", awaits="told of the model", session={"model": name})

    def resume(self):
        self.connect(self.resume_url)
        self.send(
            "session.resume",
            session_id=self.call_id,
            resume_token=self._token,
            last_received_server_event_seq=self._seq,
        )

    def close(self):
        self.send("session.close")

    def tap(self, event):
        if (seq := event.get("server_event_seq")) and seq <= self._tapped_seq:
            return
        self._tapped_seq = seq or self._tapped_seq
        if event["type"] == self.audio_event:
            self.judge.speech_was_sent(base64.b64decode(event["delta"]))
        elif event["type"] == "response.function_call_arguments.done":
            self.judge.call_was_issued(event["call_id"])

    def take(self, event):
        kind = event["type"]
        if seq := event.get("server_event_seq"):
            assert seq == self._seq + 1, "8: an event was lost or repeated"
            self._seq = seq
        self._token = event.get("resume_token") or getattr(self, "_token", None)
        if kind == "session.created":
            self.call_id = event["session"]["id"]
        elif kind == "error":
            self.errors.append(event["error"]["code"])
            self.awaited.discard(self._requests.get(event["error"]["event_id"]))
        elif kind == "gateway.warning":
            self.warnings.append(event["code"])
        elif kind == "response.created":
            assert self.reply is None and event["response"]["id"] not in self.endings, "2: a second start"
            self.reply = event["response"]["id"]
            self.awaited.discard((event["response"]["metadata"] or {}).get("mark"))
        elif kind == "response.done":
            assert self.reply == event["response"]["id"], "2: an ending without its start"
            self.endings[self.reply], self.reply = event["response"]["status"], None
        elif kind == self.audio_event:
            assert event["response_id"] == self.reply, "2: speech outside its reply"
        elif kind == "response.function_call_arguments.done":
            self.calls[event["call_id"]] = event["name"]
            self.call_of_item[event["item_id"]] = event["call_id"]
        elif kind == self.added_event and event["item"]["type"] == "mcp_approval_request":
            self.approvals.append(event["item"]["id"])
        elif kind == self.added_event and event["item"]["type"] not in (
            "mcp_list_tools",
            "mcp_approval_response",
        ):
            assert event["previous_item_id"] in (None, *self.items) or not self.is_caller, (
                "7: an unknown item"
            )
            self.items.append(event["item"]["id"])
            self.awaited.discard(f"added {event['item']['id']}")
        elif kind in ("conversation.item.retrieved", "conversation.item.deleted"):
            self.awaited.discard(f"{kind.rpartition('.')[2]} {event.get('item_id') or event['item']['id']}")
        if kind in ("error", "gateway.warning") and "model" in str(event):
            self.awaited.discard("told of the model")
        self.awaited.discard(kind.rpartition(".")[2])


class OpenAIBeta(OpenAI):
    headers = ((b"openai-beta", b"realtime=v1"),)
    audio_event, added_event = "response.audio.delta", "conversation.item.created"
    # Its sound is at 24 kHz, so it would not reach the model sample for sample.
    audio = add_audio = None

    def _session(self):
        return {"turn_detection": self._detection(), **self._behaviour()}


class VllmOmni(OpenAI):
    url = resume_url = "/v1/realtime?model=main&duplex=1&autostart=0"

    def _session(self):
        return {"turn_detection": self._detection(), **self._behaviour()}


class SideChannel(OpenAI):
    audio = show = resume = add_audio = None

    def join(self, call_id):
        self.reply, self.awaited = None, set()  # It is told again of a reply that is under way.
        self.connect(f"/v1/realtime?call_id={call_id}")


class MiniCpm(Client):
    url = "/v1/realtime?model=main&mode=video"
    sets_detection = False

    def open(self):
        self.connect()
        self.awaited.add("session.created")
        self.socket.write({"type": "session.init"})

    def audio(self, sound):
        self._append(audio=pcm.encode(sound, "float32"))

    def show(self, picture):
        self._append(video_frames=[picture])

    def interrupt(self):
        self._append(force_listen=True)

    def close(self):
        self.socket.write({"type": "session.close"})

    def _append(self, **given):
        self.socket.write({"type": "input.append", "input": given})

    def tap(self, event):
        if event.get("kind") == "audio":
            self.judge.speech_was_sent(pcm.decode(base64.b64decode(event["audio"]), "float32"))

    def take(self, event):
        self.call_id = event.get("session_id") or self.call_id
        self.awaited.discard(event["type"])


class Gemini(Client):
    url = GeminiClientDialect.path
    goes_on_after_tools = True
    _handle = None
    _calls_before_handle = _known_calls = ()  # Those that came before its handle, or on this socket.

    def open(self, **more):
        self.connect()
        self.awaited.add("setupComplete")
        self._known_calls = self._calls_before_handle
        options = self.options
        detection = {
            "disabled": not options.detection,
            "endOfSpeechSensitivity": "END_SENSITIVITY_LOW" if options.detection == "semantic_vad" else None,
            "silenceDurationMs": 500,
        }
        handling = None if options.interrupts else "NO_INTERRUPTION"
        declared = [{"name": "quick"}, {"name": "slow", "behavior": "NON_BLOCKING"}]
        setup = {
            "model": "main",
            "tools": [{"functionDeclarations": declared}],
            "realtimeInputConfig": {"automaticActivityDetection": detection, "activityHandling": handling},
            "sessionResumption": {"handle": self._handle},
        }
        self.socket.write({"setup": setup | more})

    def resume(self):
        self.open()

    def resume_with(self, instructions):
        self.open(systemInstruction=instructions)

    def open_badly(self, fault):
        """Returns the socket of another call, whose setup cannot be taken."""
        huge = [{"name": f"tool{number}", "description": "x" * 30_000} for number in range(10)]
        setup = (
            {"tools": [{"functionDeclarations": huge}]}
            if fault == "tools"
            else {"generationConfig": {"topK": fault}}
        )
        socket = self.world.connect(self.url, "key", lambda _: None, lambda _: None)
        socket.write({"setup": {"model": "other", **setup}})
        return socket

    def audio(self, sound):
        self._input(audio={"mimeType": "audio/pcm;rate=16000", "data": sound})

    def show(self, picture):
        self._input(video={"mimeType": "image/jpeg", "data": picture})

    def commit(self):
        self._input(activityEnd={})

    def add(self, role, text):
        self.socket.write({"clientContent": {"turns": [{"role": role, "parts": [{"text": text}]}]}})

    def ask(self, text):
        self._input(text=text)

    def answer(self, call_id, text, scheduling=None):
        result = {"id": call_id, "response": text, "scheduling": scheduling}
        self.socket.write({"toolResponse": {"functionResponses": [result]}})

    def close(self):
        self.socket.write({"gatewayClose": {}})

    def _input(self, **given):
        self.socket.write({"realtimeInput": given})

    def tap(self, message):
        match message:
            case {"serverContent": {"modelTurn": {"parts": [{"inlineData": {"data": sound}}]}}}:
                self.judge.speech_was_sent(base64.b64decode(sound))
            case {"sessionResumptionUpdate": {"newHandle": handle}}:
                self.judge.handle_was_sent(Handle.decode(handle).said)

    def take(self, message):
        match message:
            case {"setupComplete": {"sessionId": call_id}}:
                assert self.call_id in (None, call_id), "8: the resume began another call"
                self.call_id = call_id
                self.awaited.discard("setupComplete")
            case {"sessionResumptionUpdate": {"newHandle": handle}}:
                self._handle, self._calls_before_handle = handle, self._known_calls
            case {"toolCall": {"functionCalls": calls}}:
                for call in calls:
                    assert call["id"] not in self._known_calls, "5: a call was issued twice"
                    self._known_calls += (call["id"],)
                    if call["name"] == "slow":
                        self.judge.non_blocking.add(call["id"])
                    self.calls[call["id"]] = call["name"]
                    self.judge.call_was_issued(call["id"])
            case {"toolCallCancellation": {"ids": ids}}:
                for call_id in ids:
                    name = self.calls.pop(call_id, None)
                    assert name != "slow" or self.judge.is_overdue(call_id), (
                        "5: a NON_BLOCKING call was cancelled"
                    )
                    self.judge.call_was_closed(call_id)


class Live(Client):
    url = "/v1/live/sessions"
    sets_detection = False

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.errors, self._count, self._response = [], 0, None
        self.streamed_at = 0
        self.judge.sent_is_heard = True

    def send(self, type, is_answered=False, **fields):
        self._count += 1
        self.awaited |= {str(self._count)} if is_answered else set()
        self.socket.write({"type": type, "event_id": str(self._count), **fields})

    def open(self):
        self.connect()
        responses = {"model": "any", "tools": [{"type": "function", "name": name} for name in TOOLS]}
        session = {
            "model": "main",
            "audio": {"format": {"rate": 16_000}},
            "delegation": {"type": "responses", "responses": responses},
            "speech_eagerness": "medium" if self.options.detection == "semantic_vad" else None,
        }
        self.send("session.start", is_answered=True, session=session)

    def audio(self, sound):
        self.send("session.input_audio.append", audio=sound)

    def show(self, picture):
        self.send("input_video_frame.append", image=picture)

    def mute(self, is_muted):
        self.send(f"session.input_audio.{'mute' if is_muted else 'unmute'}", is_answered=True)

    def add(self, role, text):
        if role == "system":
            self.send("session.instructions.append", is_answered=True, content=text)
        else:
            self.send("response.item.create", item={"content": [{"type": "input_text", "text": text}]})

    def comment(self, text):
        self.send("session.commentary.append", is_answered=True, content=text)

    def answer(self, call_id, text, scheduling=None):
        self.send(
            "response.item.create", item={"type": "function_call_output", "call_id": call_id, "output": text}
        )

    def respond(self):
        self.send("response.create")

    def close(self):
        self.send("session.close")

    def tap(self, event):
        if event["type"] == "session.output_audio.delta":
            self.streamed_at = self.world.now
            sound = np.frombuffer(base64.b64decode(event["delta"]), "<i2")
            # It has been resampled, which blurs its edges and leaves a short tail.
            if len(sound) > 300 and (level := int(np.median(sound))):
                self.judge.speech_was_sent(np.full(len(sound) * 3 // 2, level, "<i2").tobytes())

    def take(self, event):
        self.awaited.discard(event.get("client_event_id"))
        match event:
            case {"type": "session.started", "session": {"id": call_id}}:
                self.call_id = call_id
            case {"type": "error", "error": {"code": code}}:
                self.errors.append(code)
            case {"event": {"type": "response.created", "response": {"id": name}}}:
                assert self._response is None, "2: a second start"
                self._response = name
            case {"event": {"type": "response.completed", "response": {"id": name}}}:
                assert self._response == name, "2: an ending without its start"
                self._response = None
            case {"event": {"item": {"call_id": call_id, "name": name}}}:
                assert self._response and call_id not in self.judge.issued, (
                    "5: a call came twice or outside a response"
                )
                self.calls[call_id] = name
                self.judge.call_was_issued(call_id)


DIALECTS = {
    "openai": OpenAI,
    "openai-beta": OpenAIBeta,
    "openai-live": Live,
    "vllm-omni": VllmOmni,
    "minicpm": MiniCpm,
    "gemini": Gemini,
}
