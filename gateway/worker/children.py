"""Workers that run as the gateway's own child processes, and are restarted when they die."""

import asyncio
import json
import logging
import os
import sys
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from gateway.base.companion_spec import asked_for, parse_companion
from gateway.base.errors import AlreadyPrinted, UserError
from gateway.base.tasks import in_background, race
from gateway.base.worker_spec import WorkerSpec
from gateway.links.base import LinkError, LinkOptions
from gateway.links.native import CHILD_SCHEME, NativeEndpoint
from gateway.worker.loading import check_installed

log = logging.getLogger(__name__)

LONGEST_PAUSE_S = 30
# A child that fails this many health checks in a row is frozen, and is replaced.
FROZEN_CHECKS = 3
CHECK_S = 2
ASKED_S = 0.5
# Where they share a core, the calls' audio goes before their captions.
COMPANION_NICENESS = 10


@asynccontextmanager
async def children(specs: Sequence[WorkerSpec]) -> AsyncIterator[list[WorkerSpec]]:
    """`specs`, with each model replaced by the address of a child that serves it."""
    for spec in specs:
        if spec.is_child:
            check_installed(spec.target, dict(spec.options))
    # Only this user can enter the folder, so the sockets in it need no secret.
    with tempfile.TemporaryDirectory(prefix="duplex-") as folder:
        sockets = {index: Path(folder, str(index + 1)) for index, spec in enumerate(specs) if spec.is_child}
        async with in_background(*(_supervise(specs[index], socket) for index, socket in sockets.items())):
            yield [
                spec._replace(target=f"{CHILD_SCHEME}{sockets[index]}") if index in sockets else spec
                for index, spec in enumerate(specs)
            ]


@asynccontextmanager
async def companion_child(text: str) -> AsyncIterator[str]:
    """`--companion`, with the address of a child that starts when a gateway process first asks for it."""
    spec = parse_companion(text)
    if not spec or spec.url or spec.socket:
        yield text
        return
    with tempfile.TemporaryDirectory(prefix="duplex-") as folder:
        socket = Path(folder, "companion")
        async with in_background(_supervise_companion(spec.options, socket)):
            yield spec._replace(options=spec.options | {"socket": str(socket)}).text


async def _supervise_companion(options: dict[str, str], socket: Path) -> None:
    features: set[str] = set()
    slots = int(options["slots"]) if "slots" in options else None
    options = {name: value for name, value in options.items() if name != "slots"}

    async def until_more_is_asked() -> None:
        while asked_for(socket) == features:
            await asyncio.sleep(ASKED_S)

    await until_more_is_asked()
    while features := asked_for(socket):
        spec = WorkerSpec("companion", slots=slots, options=(*options.items(), ("only", ",".join(features))))
        try:
            await race(_supervise(spec, socket, COMPANION_NICENESS), until_more_is_asked())
        except UserError as error:
            log.warning("%s. Calls go on without it; it is tried again in %d s.", error, LONGEST_PAUSE_S)
            await asyncio.sleep(LONGEST_PAUSE_S)


async def _supervise(spec: WorkerSpec, socket: Path, niceness: int = 0) -> None:
    command = [
        sys.executable,
        "-P",  # Otherwise a gateway.py in the current folder would be run in our place.
        "-m",
        "gateway",
        "worker",
        "--model",
        spec.target,
        "--child-socket",
        str(socket),
    ]
    command += [f"--slots={spec.slots}"] if spec.slots else []
    has_served, pause_s = False, 0.0
    while True:
        socket.unlink(missing_ok=True)
        # The child exits when its input closes, so it cannot outlive a killed gateway.
        # Its own session keeps Ctrl-C from reaching it before the calls have ended.
        child = await asyncio.create_subprocess_exec(
            *command, stdin=asyncio.subprocess.PIPE, start_new_session=True
        )
        try:
            if niceness:
                os.setpriority(os.PRIO_PROCESS, child.pid, min(19, os.nice(0) + niceness))
            # Options may hold a key, and anyone on the machine can read a command line.
            assert child.stdin
            child.stdin.write(json.dumps(dict(spec.options)).encode() + b"\n")
            await race(child.wait(), _until_frozen(socket))
        finally:
            with suppress(ProcessLookupError):
                child.kill()
            await child.wait()
        has_served |= socket.exists()
        if not has_served:
            if child.returncode == 1:
                raise AlreadyPrinted(f"the {spec.target} worker did not start; see its message")
            raise UserError(f"the {spec.target} worker did not start (exit status {child.returncode})")
        pause_s = 0 if socket.exists() else min(2 * pause_s + 1, LONGEST_PAUSE_S)
        log.warning("the %s worker stopped (exit status %s); restarting it", spec.target, child.returncode)
        await asyncio.sleep(pause_s)


async def _until_frozen(socket: Path) -> None:
    backend, failures = NativeEndpoint(f"{CHILD_SCHEME}{socket}", LinkOptions()), 0
    while failures < FROZEN_CHECKS:
        await asyncio.sleep(CHECK_S)
        try:
            if socket.exists():
                await backend.probe("")  # Any answer shows that it is not frozen.
            failures = 0
        except LinkError:
            failures += 1
