"""`--processes`: one parent holds the slots and the model workers; its children take the calls."""

import asyncio
import dataclasses
import logging
import math
import multiprocessing
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from ctypes import c_double
from functools import partial
from multiprocessing.process import BaseProcess
from multiprocessing.queues import SimpleQueue
from multiprocessing.synchronize import Event
from pathlib import Path

import uvloop
from prometheus_client.multiprocess import mark_process_dead

from duplex_codecs import MediaError
from gateway.base.errors import UserError
from gateway.base.fleet import Fleet
from gateway.base.logs import LogFormat, start_logging
from gateway.base.metrics import SHARED_FOLDER
from gateway.base.network import listen, reachable_url
from gateway.base.settings import Settings
from gateway.base.tasks import in_background, on_hangup, signals
from gateway.base.tenants import Tenants
from gateway.base.worker_spec import parse_spec
from gateway.links.base import LinkOptions
from gateway.links.schemes import make_endpoint
from gateway.pool.sibling import SIBLING_SCHEME, serve_ledger
from gateway.processes.single import Frontend, run_process
from gateway.server.app import Gateway
from gateway.worker.children import children, companion_child

log = logging.getLogger(__name__)

CHECK_S = 0.1
RESTART_S = 1
# A child whose event loop has not run for this long is frozen.
FROZEN_S = 8


async def run_siblings(
    count: int,
    settings: Settings,
    frontend: Frontend,
    folder: Path,
    style: LogFormat,
    on_ready: Callable[[], object],
) -> None:
    host, port = frontend.listener.getsockname()[:2]
    frontend.listener.close()  # It was opened only to prove that no other program has the port.
    os.environ[SHARED_FOLDER] = str(folder)
    store = settings.store or serve_ledger()
    flagged = [parse_spec(text) for text in settings.workers]
    fleet = Fleet(flagged, settings.workers_file, partial(make_endpoint, options=LinkOptions()))
    # The children read copies, so that one which restarts never meets a file that is being edited.
    tenants, tenants_copy, fleet_copy = Tenants(settings), folder / "tenants.toml", folder / "workers.toml"

    def share_files() -> None:
        for copy, text in ((tenants_copy, tenants.text), (fleet_copy, fleet.text)):
            copy.with_suffix(".new").write_text(text, "utf-8")
            copy.with_suffix(".new").replace(copy)

    def reload() -> None:
        if fleet.reload() | tenants.reload():
            share_files()
            signal_all(signal.SIGHUP)

    share_files()
    spawner, received = multiprocessing.get_context("spawn"), signals()
    running: dict[int, BaseProcess] = {}
    mistakes = spawner.SimpleQueue()
    readiness = [spawner.Event() for _ in range(count)]

    pulses = [spawner.RawValue("d", math.inf) for _ in range(count)]

    def has_stopped(number: int) -> bool:
        """A frozen child is killed."""
        if time.monotonic() - pulses[number].value > FROZEN_S and running[number].is_alive():
            running[number].kill()
        return running[number].exitcode is not None

    async def keep(number: int, own: Frontend) -> None:
        while True:
            pulses[number].value = math.inf  # Until it has started.
            child = running[number] = spawner.Process(
                target=_child, args=(settings, own, style, readiness[number], pulses[number], mistakes)
            )
            child.start()
            await _until(lambda: has_stopped(number))
            mark_process_dead(child.pid)  # type: ignore[no-untyped-call]
            if not readiness[number].is_set() and child.exitcode and child.exitcode > 0:
                raise UserError("a gateway process did not start" if mistakes.empty() else mistakes.get())
            log.warning("a gateway process stopped (exit status %s); restarting it", child.exitcode)
            await asyncio.sleep(RESTART_S)

    async def announce() -> None:
        await _until(lambda: all(ready.is_set() for ready in readiness))
        on_ready()

    def signal_all(number: signal.Signals) -> None:
        for child in list(running.values()):
            if child.pid and child.is_alive():
                os.kill(child.pid, number)

    async def pass_on_signals() -> None:
        while True:
            signal_all(await received.get())

    async with (
        children(flagged) as specs,
        companion_child(settings.companion) as companion,
    ):
        workers = [spec.text for spec in specs]
        settings = dataclasses.replace(
            settings,
            workers=workers,
            companion=companion,
            store=store,
            tenants=settings.tenants and tenants_copy,
            workers_file=settings.workers_file and fleet_copy,
            webhook_queue=settings.webhook_queue_path if settings.tenants and not settings.store else None,
        )
        with ExitStack() as stack:
            # The parent holds each listener, so that connections wait while a child restarts.
            frontends = [
                frontend._replace(listener=stack.enter_context(listen(host, port, shared=True)))
                for _ in range(count)
            ]
            stop = signal.SIGTERM  # A child that is still importing would answer SIGINT with a traceback.
            try:
                async with in_background(
                    on_hangup(reload),
                    announce(),
                    *(keep(number, own) for number, own in enumerate(frontends)),
                ):
                    stop = await received.get()
            finally:
                stack.close()
                signal_all(stop)
                async with in_background(pass_on_signals()):
                    await _until(lambda: all(map(has_stopped, running)))


async def _until(condition: Callable[[], bool]) -> None:
    while not condition():
        await asyncio.sleep(CHECK_S)


def _child(
    settings: Settings,
    frontend: Frontend,
    style: LogFormat,
    ready: Event,
    pulse: c_double,
    mistakes: "SimpleQueue[str]",
) -> None:
    def end_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent
        parent.join()
        os.kill(os.getpid(), signal.SIGINT)

    async def beat() -> None:
        while True:
            pulse.value = time.monotonic()
            await asyncio.sleep(1)

    async def run(gateway: Gateway, direct: socket.socket) -> None:
        async with in_background(beat()):
            await run_process(gateway, frontend, ready.set, direct)

    os.setsid()  # Ctrl-C reaches it through its parent, once.
    threading.Thread(target=end_with_parent, daemon=True).start()
    start_logging(style)
    try:
        # The shared port may lead to any sibling, so each has a port of its own for forwarded requests.
        alone = str(settings.store).startswith(SIBLING_SCHEME)
        direct = listen("127.0.0.1" if alone else settings.host, 0)
        own_url = reachable_url(
            frontend.scheme, direct, settings.store, None if alone else frontend.advertised_host
        )
        uvloop.run(run(Gateway(dataclasses.replace(settings, own_url=own_url)), direct))
    except (UserError, OSError, MediaError) as error:
        mistakes.put(str(error))
        raise SystemExit(1) from None
