"""Runs many sessions on a schedule that no server can slow down."""

import asyncio
import random
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass

import httpx

from gateway.base.errors import UserError
from gateway.base.tasks import in_background
from gateway.client.dialects import OpenAIClientDialect
from gateway.client.loadtest.meter import Meter
from gateway.client.loadtest.tally import SESSIONS_WITH_TURNS, Tally
from gateway.client.loadtest.track import Track
from gateway.client.loadtest.transcript import CallTurns
from gateway.client.recorded_tools import RecordedTools
from gateway.client.transport import Transport, websocket_transport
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


async def run_load(plan: Plan, sessions: int, tally: Tally) -> None:
    async with (
        httpx.AsyncClient(timeout=30) as http,
        in_background(_watch_own_lag(tally)),
        asyncio.TaskGroup() as tasks,
    ):
        for number in range(sessions):
            due_at = tally.started_at + plan.ramp_s * number / sessions
            await asyncio.sleep(due_at - time.monotonic())
            tasks.create_task(_Session(plan, number, tally).run(due_at, http))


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
        if number < max(SESSIONS_WITH_TURNS, len(plan.tracks)):
            tally.calls.append(CallTurns(self._track.name, self._track.input, self._meter.dialogue.turns))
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
                        webrtc_transport(plan.url, plan.api_key, http, decodes=False)
                    )
                else:
                    transport = await stack.enter_async_context(
                        websocket_transport(plan.url, plan.api_key, plan.dialect)
                    )
                await self._open(transport, due_at)
                async with in_background(self._send(transport)):
                    await self._receive(transport)
                tally.completed += 1
        except UserError as error:
            tally.error("connect_failed" if transport is None else "malformed_event", str(error))
        except (KeyError, TypeError, AttributeError) as error:
            tally.error("malformed_event", repr(error))
        except asyncio.CancelledError:
            tally.abandoned += 1
            raise
        except _Failed as failure:
            if not self._meter.just_erred:  # Otherwise the server has named the cause.
                tally.error(*failure.args)
        else:
            finished = True
        finally:
            tally.live -= 1
            self._meter.worker_returned(time.monotonic())
            track_lost_s = transport.lost_s if isinstance(transport, WebRtcTransport) else None
            if verdict := self._meter.audit.verdict(track_lost_s, finished):
                tally.counts.update(lost_samples=verdict[0], repeated_samples=verdict[1])

    async def _open(self, transport: Transport, due_at: float) -> None:
        dialect, queued_at, kind = self._plan.dialect, None, None
        # A MiniCPM-o backend has no queue, so its client speaks first.
        greeting = None if self._is_minicpm_backend else dialect.greeting
        with suppress(TimeoutError):
            async with asyncio.timeout(READY_TIMEOUT_S):
                while kind != dialect.ready:
                    if kind == greeting:
                        await transport.send(dialect.opening())
                    kind = await self._next(transport)
                    if kind == "session.queued":
                        queued_at, self._tally.queued = time.monotonic(), self._tally.queued + 1
                        self._tally.note("sessions_queued")
                now = time.monotonic()
                self._tally.time("connect", (queued_at or now) - due_at, now)
                self._tally.time("waiting", now - (queued_at or now), now)
                return
        raise _Failed("no_session", f"no session began in {READY_TIMEOUT_S} s")

    async def _receive(self, transport: Transport) -> None:
        while await self._next(transport) != "session.closed":
            pass

    async def _next(self, transport: Transport) -> str:
        message = await transport.receive()
        if message is None:
            raise _Failed("connection_lost", "the server closed the connection")
        message = self._plan.dialect.understood(message)
        self._meter.received(message, time.monotonic())
        for answer in self._tools.answers(message):
            await transport.send(answer)
        if lacking := self._tools.lacking:
            self._note_unrecorded(lacking)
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
        for use in self._meter.dialogue.answering(None).tools:
            use.recorded = (use.name, use.arguments) in self._track.results

    async def _send(self, transport: Transport) -> None:
        plan, started_at, due_at = self._plan, time.monotonic(), 0.0
        for send in self._track.play(plan.duration_s):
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
        await self._tools.settled(CLOSE_TIMEOUT_S)
        self._closing = True
        self._meter.flushed(due_at + transport.media_lag_s)
        await transport.send(plan.dialect.farewell())
        # A server that reads slowly still has all that was sent early ahead of it.
        await asyncio.sleep(CLOSE_TIMEOUT_S + max(0, (due_at - started_at) * (plan.speed - 1)))
        raise _Failed("close_timeout", "the server did not close the call")
