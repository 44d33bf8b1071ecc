"""The servers under test. Each gets one core, with all its processes; the client has another."""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil

from bench.media import PEERS
from tests.support.servers import command, free_port
from tests.support.stores import wait_for_port

CORES = sorted(os.sched_getaffinity(0))


def on_server_core():
    os.sched_setaffinity(0, CORES[:1])


@contextmanager
def client_core():
    os.sched_setaffinity(0, CORES[-1:])
    try:
        yield
    finally:
        os.sched_setaffinity(0, CORES)


@contextmanager
def ours(*flags, **options):
    with (
        tempfile.TemporaryDirectory() as folder,
        command(
            folder,
            *(["-m", "gateway"] if options else []),
            "serve",
            *([] if any("--worker" in flag for flag in flags) else ["--worker", "echo"]),
            *flags,
            preexec_fn=on_server_core,
            cwd=folder,
            **options,
        ) as server,
        client_core(),
    ):
        yield server


def baseline():
    """The checkout of another release that BASELINE names."""
    folder = os.environ["BASELINE"]
    return ours(program=sys.executable, env=os.environ | {"PYTHONPATH": f"{folder}:{folder}/codecs"})


def pipecat():
    return _script(PEERS / "bin/python", "pipecat_server.py")


def floor():
    return _script(sys.executable, "floor_server.py")


@contextmanager
def _script(python, name):
    port = free_port()
    arguments = [python, "-I", Path(__file__).with_name(name), str(port)]
    with subprocess.Popen(arguments, preexec_fn=on_server_core, stderr=subprocess.DEVNULL) as server:
        try:
            wait_for_port(port, 60)
            server.url, server.http = f"ws://127.0.0.1:{port}", f"http://127.0.0.1:{port}"
            with client_core():
                yield server
        finally:
            server.kill()


def family(server):
    return [parent := psutil.Process(server.pid), *parent.children(recursive=True)]


def cpu_s(server):
    return sum(sum(process.cpu_times()[:2]) for process in family(server))


def megabytes(server):
    return sum(process.memory_info().rss for process in family(server)) / 1e6
