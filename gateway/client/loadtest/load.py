"""Runs many sessions on a schedule that no server can slow down."""

import asyncio
import math
import random
import time
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

import httpx

from duplex.timeline import RATE, to_samples
from duplex_codecs.pcm import AudioFormat
from gateway.base.errors import UserError
from gateway.base.tasks import in_background
from gateway.client.dialects import Message, OpenAIClientDialect
from gateway.client.loadtest.meter import Meter
from gateway.client.loadtest.tally import SESSIONS_WITH_TURNS, Tally
from gateway.client.loadtest.track import Track
from gateway.client.loadtest.transcript import CallTurns
from gateway.client.recorded_tools import RecordedTools
from gateway.client.script import AudioStep
from gateway.client.transport import REPLY_RATE, Transport, websocket_transport
from gateway.client.turn_taking.player import Player
from gateway.client.webrtc import Rtp, WebRtcTransport, webrtc_transport

READY_TIMEOUT_S = 660
CLOSE_TIMEOUT_S = 60
LAG_CHECK_S = 0.05


@dataclass(frozen=True, kw_only=True)
class Plan:
    url: str
    api_key: str | None = None
    dialect: OpenAIClientDialect
    webrtc: bool = False
    tracks: Sequence[Track]
    ramp_s: float = 1
    duration_s: float | None = None
    speed: float = 1
    jitter_s: float = 0
    # By a clip's name, where to write what the model said during it, and how many seconds.
    outputs: Mapping[str, tuple[Path, float]] = field(default_factory=dict)


async def run_load(plan: Plan, sessions: int, tally: Tally) -> None:
    """`sessions` run at once. Each that ends is followed by another, until all that are planned have run."""
    later = iter(range(sessions, tally.planned))

    async def run_in_turn(first: int, due_at: float) -> None:
        await _Session(plan, first, tally).run(due_at, http)
        for number in later:
            await _Session(plan, number, tally).run(time.monotonic(), http)

    async with (
        httpx.AsyncClient(timeout=30) as http,
        in_background(_watch_own_lag(tally)),
        asyncio.TaskGroup() as tasks,
    ):
        for number in range(sessions):
            due_at = tally.started_at + plan.ramp_s * number / sessions
            await asyncio.sleep(due_at - time.monotonic())
            tasks.create_task(run_in_turn(number, due_at))


async def _watch_own_lag(tally: Tally) -> None:
    while True:
        due_at = time.monotonic() + LAG_CHECK_S
        await asyncio.sleep(LAG_CHECK_S)
        tally.time("own_lag", (now := time.monotonic()) - due_at, now)


class _Failed(Exception):
    pass


class _Session:
    def __init__(self, plan: Plan, number: int, tally: Tally) -> None:
        self._plan = plan
        self._tally = tally
        self._track = plan.tracks[number % len(plan.tracks)]
        self._random = random.Random(number)
        self._meter = Meter(tally, plan.dialect.reply_format, plan.speed, plan.webrtc)
        self._tools = RecordedTools(self._track.results)
        self._number = number
        self._output = plan.outputs.get(self._track.name) if number < len(plan.tracks) else None
        self._player: Player | None = None
        self._closing = False
        self._is_minicpm_backend = plan.url.endswith("/backend")

    async def run(self, due_at: float, http: httpx.AsyncClient) -> None:
        plan, tally, finished = self._plan, self._tally, False
        transport: Transport | None = None
        tally.started += 1
        tally.live += 1
        try:
            async with AsyncExitStack() as stack:
                if plan.webrtc:
                    transport = await stack.enter_async_context(
                        webrtc_transport(plan.url, plan.api_key, http, decodes=bool(self._output))
                    )
                else:
                    transport = await stack.enter_async_context(
                        websocket_transport(plan.url, plan.api_key, plan.dialect)
                    )
                await self._open(transport, due_at)
                if self._output:
                    await self._lead_in(transport)
                    heard_as = AudioFormat("pcm16", REPLY_RATE) if plan.webrtc else plan.dialect.reply_format
                    self._player = stack.enter_context(closing(Player(heard_as, time.monotonic())))
                async with in_background(self._send(transport)):
                    await self._receive(transport)
                if missing := self._meter.unanswered_units:
                    self._meter.just_erred = False
                    raise _Failed("unanswered", f"the call ended with {missing} s of its audio unanswered")
                if self._player and self._output:
                    await asyncio.to_thread(self._player.save, *self._output)
                tally.completed += 1
        except UserError as error:
            tally.error("connect_failed" if transport is None else "malformed_event", str(error))
        except (KeyError, TypeError, AttributeError) as error:
            tally.error("malformed_event", repr(error))
        except asyncio.CancelledError:
            tally.abandoned += 1
            raise
        except _Failed as failure:
            tally.counts["unanswered_units"] += self._meter.unanswered_units
            if not self._meter.just_erred:  # Otherwise the server has named the cause.
                tally.error(*failure.args)
        else:
            finished = True
            if tally.counts["units"]:
                tally.counts["unanswered_units"] += 0
        finally:
            tally.live -= 1
            self._meter.end_loss(time.monotonic(), came_back=False)
            self._keep_turns()
            track_lost_s = transport.lost_s if isinstance(transport, WebRtcTransport) else None
            if verdict := self._meter.audit.verdict(track_lost_s, finished):
                tally.counts.update(lost_samples=verdict[0], repeated_samples=verdict[1])

    def _keep_turns(self) -> None:
        track, dialogue, tally = self._track, self._meter.dialogue, self._tally
        if self._number < max(SESSIONS_WITH_TURNS, len(self._plan.tracks)):
            tally.calls[self._number] = CallTurns(track.name, track.input, dialogue.turns, track.span)
            if dialogue.is_cut:
                tally.warning("transcript_cut", f"The transcript of {track.name} is too long to keep whole.")
        if track.left_out:
            kinds = ", ".join(sorted(track.left_out))
            tally.warning(
                "event_not_sent", f"This dialect cannot send these events of {track.name}: {kinds}."
            )

    async def _open(self, transport: Transport, due_at: float) -> None:
        dialect, tally, queued_at, kind = self._plan.dialect, self._tally, None, None
        # A MiniCPM-o backend has no queue, so its client speaks first.
        greeting = None if self._is_minicpm_backend else dialect.greeting
        try:
            async with asyncio.timeout(READY_TIMEOUT_S):
                while kind != dialect.ready:
                    if kind == greeting:
                        await transport.send(dialect.opening())
                    kind = self._take(await self._next(transport))
                    if kind == "session.queued":
                        queued_at, tally.queued = time.monotonic(), tally.queued + 1
                        tally.note("sessions_queued")
        except TimeoutError:
            raise _Failed("no_session", f"no session began in {READY_TIMEOUT_S} s") from None
        finally:  # A caller who never got a slot has waited too.
            if queued_at or kind == dialect.ready:
                now = time.monotonic()
                tally.time("connect", (queued_at or now) - due_at, now)
                tally.time("waiting", now - (queued_at or now), now)

    async def _lead_in(self, transport: Transport) -> None:
        """A duplex model that is still reading its prompt would miss the start of a clip.

        So it first gets a second of silence, and the clip begins once it has answered that.
        """
        meter, model = self._meter, self._meter.capabilities
        if self._plan.webrtc or not (model.get("duplex") and "instructions" in model.get("features", ())):
            return
        for payload in self._track.sends[0].payloads if not self._track.sends[0].samples else ():
            if isinstance(payload, bytes):  # The instructions.
                await transport.send(payload)
        step = to_samples(model.get("step_ms", 1000))
        samples = math.ceil(RATE / step) * step
        for _, messages in self._plan.dialect.script([AudioStep(1, bytes(2 * samples))]):
            for message in messages:
                await transport.send(message)
        meter.lead_in = meter.audit.sent = samples
        is_starting = False
        with suppress(TimeoutError):
            async with asyncio.timeout(READY_TIMEOUT_S):
                while meter.unanswered_units or is_starting:
                    message = await self._next(transport)
                    if message.get("code") in ("model_starting", "audio_skipped"):
                        is_starting = message["code"] == "model_starting"
                    else:
                        self._take(message)

    async def _receive(self, transport: Transport) -> None:
        kind = None
        while kind != "session.closed":
            kind = self._take(message := await self._next(transport))
            for answer in self._tools.answers(message):
                await transport.send(answer)
            if lacking := self._tools.lacking:
                self._note_unrecorded(lacking)

    async def _next(self, transport: Transport) -> Message:
        message = await transport.receive()
        if message is None:
            raise _Failed("connection_lost", "the server closed the connection")
        return self._plan.dialect.understood(message)

    def _take(self, message: Message) -> str:
        self._meter.received(message, now := time.monotonic())
        if self._player:
            self._player.received(message, now)
        if message["type"] == "session.closed":
            reason = message.get("diagnostic") or message.get("reason")
            # A MiniCPM-o backend ends the session on our `session.close`, but calls it an error.
            as_asked = self._is_minicpm_backend or str(reason).startswith(("client", "stopped", "load_test"))
            if not (self._closing and as_asked):
                raise _Failed(str(reason), "the server ended the call")
        return str(message["type"])

    def _note_unrecorded(self, names: list[str]) -> None:
        self._tally.counts["unrecorded_tool_calls"] += len(names)
        self._tally.first_errors.setdefault("unrecorded_tool_call", names[0][:300])
        for use in self._meter.dialogue.reply(None).tools:
            use.recorded = (use.name, use.arguments) in self._track.results

    async def _send(self, transport: Transport) -> None:
        plan, started_at, due_at = self._plan, time.monotonic(), 0.0
        for send in self._track.play(plan.duration_s, self._meter.lead_in / RATE):
            due_at = max(due_at, started_at + send.due_s / plan.speed + self._random.random() * plan.jitter_s)
            if send.payloads or send.mark:
                await asyncio.sleep(due_at - time.monotonic())
            self._meter.sent(send, due_at)
            for payload in send.payloads:
                if isinstance(payload, Rtp) and isinstance(transport, WebRtcTransport):
                    transport.push(payload)
                elif isinstance(payload, bytes):
                    await transport.send(payload)
        await asyncio.sleep(transport.media_lag_s)
        is_duplex = self._meter.capabilities.get("duplex", False)
        if not await self._tools.settled(is_duplex, lambda: self._meter.unanswered_units > 0):
            raise _Failed("reply_timeout", "the reply to a tool's result never ended")
        self._closing = True
        self._meter.flushed(due_at + transport.media_lag_s)
        await transport.send(plan.dialect.farewell())
        # A server that reads slowly still has all that was sent early ahead of it.
        await asyncio.sleep(CLOSE_TIMEOUT_S + max(0, (due_at - started_at) * (plan.speed - 1)))
        raise _Failed("close_timeout", "the server did not close the call")
