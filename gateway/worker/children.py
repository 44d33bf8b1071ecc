"""Workers that run as the gateway's own child processes, and are restarted when they die."""

import asyncio
import json
import logging
import sys
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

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


async def _supervise(spec: WorkerSpec, socket: Path) -> None:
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
