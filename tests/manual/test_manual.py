"""The manual and the examples, held against the product."""

import asyncio
import json
import re
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import get_args

import httpx
import pytest
import typer

from gateway.base.metrics import Metrics
from gateway.cli import app
from gateway.dialects.minicpm import dialect as minicpm
from gateway.protocols import vllm_omni as vllm_omni_wire
from tests.support.clients import b64, client, spoken_turn
from tests.support.media import level, opened, rms, shape
from tests.support.models import Agent, Answerer
from tests.support.servers import free_port, gateway_for, run
from tests.support.stores import wait_for_port

ROOT = Path(__file__).parents[2]


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text()


def test_every_flag_metric_and_client_event_is_listed():
    commands = typer.main.get_command(app).commands.values()
    flags = {
        flag
        for command in commands
        for option in command.params
        if not option.hidden
        for flag in option.opts
        if flag[0] == "-"
    }
    assert flags == set(re.findall(r"^\| `(--[\w-]+)", page("commands"), re.M))
    metrics = set(re.findall(r"# TYPE (\w+)(?<!_created) ", Metrics().render({}).decode()))
    assert metrics == set(re.findall(r"^\| `(duplex_\w+)", page("observability"), re.M))
    events = [*get_args(vllm_omni_wire.Event), minicpm.Init, minicpm.Append]
    assert not [kind for kind in events if f"`{kind.__struct_config__.tag}`" not in page("protocol")]


def test_every_link_leads_somewhere():
    for document in (*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")):
        for target in re.findall(r"\]\((?!http)([^)#]+)", document.read_text()):
            assert (document.parent / target).exists(), (document.name, target)
    readme = (ROOT / "README.md").read_text()
    assert all(f"({path.relative_to(ROOT)})" in readme for path in ROOT.glob("docs/**/*.md"))


@pytest.mark.parametrize(("number", "name"), [(0, "light_meter"), (1, "parrot"), (2, "streaming_torch")])
def test_the_manuals_models_are_the_examples(number, name):
    shown = re.findall(r"```python\n(.*?)```", page("models"), re.S)[number]
    assert shown in (ROOT / f"examples/{name}.py").read_text()


async def test_the_turn_based_example_says_the_turn_back():
    async with (
        gateway_for(runpy.run_path(ROOT / "examples/parrot.py")["Parrot"]()) as server,
        client(server) as call,
    ):
        await call.configure(turn_detection=None)
        await spoken_turn(call, 2)
        await call.finish()
    assert call.audio() == level(1000, 2)


async def test_the_torch_example_gives_back_what_it_hears():
    model = runpy.run_path(f"{ROOT}/examples/streaming_torch.py")["Streaming"]()
    async with gateway_for(model) as server, client(server) as call:
        await call.configure()
        await call.append(level(0) + level(5000, 0.8) + level(0, 1.2))
        await call.finish()
    assert call.audio().count(level(5000, 0.79)) == len(call.all("response.done")) == 1


def matches(shown, real):
    if isinstance(shown, dict):
        return all(matches(value, real[key]) for key, value in shown.items())
    return real.startswith(shown[:-1]) if shown.endswith("…") else shown == real


async def test_the_exchange_that_opens_the_protocol_page():
    class Brief(Answerer):
        def respond(self, prompt):
            yield {"audio": level(1000), "text": "Red."}

    media = {"<base64 JPEG>": b64(shape("red")), "<base64 PCM16 at 24 kHz>": b64(level(1000))}
    lines = re.findall(r"^([<>]) (\{.*)", page("protocol"), re.M)
    async with gateway_for(Brief()) as server, client(server, first=None) as call, asyncio.timeout(30):
        for direction, text in lines:
            if direction == ">":
                await call.socket.send(re.sub("<.*>", lambda name: media[name[0]], text))
            else:
                assert matches(json.loads(text), real := json.loads(await call.socket.recv())), real
    assert real["type"] == "response.done"


def test_the_slicer_and_tiler_alone():
    names = {"microphone": level(1), "camera": [shape("red")] * 5}
    exec(re.findall(r"```python\n(.*?)```", page("python-api"), re.S)[-1], names)
    assert (opened(names["base"]).size, opened(names["tiled"]).size) == ((480, 360), (643, 483))


async def test_the_openai_sdk_example(tmp_path):
    (tmp_path / "photo.jpg").write_bytes(shape("red"))
    async with gateway_for(model := Answerer()) as server:
        command = [sys.executable, ROOT / "examples/openai_sdk.py", "photo.jpg", server.http]
        printed = await asyncio.to_thread(subprocess.check_output, command, cwd=tmp_path, timeout=60)
    assert printed == b"First sentence. Second sentence.\n" and model.units[0].base
    assert rms((tmp_path / "reply.wav").read_bytes()[44:]) > 1000


def test_the_tutorial_shows_the_examples_that_the_tests_run():
    shown = re.findall(r"```python\n(.*?)```", page("tutorial"), re.S)
    for lines, name in zip(shown, ("light_meter", "own_page", "own_tool"), strict=True):
        assert (ROOT / f"examples/{name}.py").read_text().endswith(lines)


async def test_the_tutorials_tool():
    async with gateway_for(Agent(reply_s=1)) as server:
        command = [sys.executable, ROOT / "examples/own_tool.py", server.url]
        printed = await asyncio.to_thread(subprocess.check_output, command, timeout=60)
    assert printed.startswith(b"It is sunny in Paris.")


async def test_the_gateway_mounted_in_another_app():
    port = free_port()
    command = [sys.executable, "-m", "uvicorn", "mounted:app", "--port", str(port)]
    with subprocess.Popen(command, cwd=ROOT / "examples") as server:
        try:
            wait_for_port(port, 60)
            async with client(SimpleNamespace(url=f"ws://127.0.0.1:{port}/voice")) as call:
                await call.configure()
                await call.append(level(5))
                await call.finish()
            assert (
                call.audio() == level(5) and "Start call" in httpx.get(f"http://127.0.0.1:{port}/voice/").text
            )
        finally:
            server.terminate()


@pytest.mark.parametrize(
    ("arguments", "variables", "words"),
    [
        (["--prot", "1"], {}, "--port"),
        ([], {"DUPLEX_PROT": "1"}, "did you mean DUPLEX_PORT"),
        ([], {"DUPLEX_PORT": "eighty"}, "--port"),
        (["--worker", "http://127.0.0.1:9"], {}, "chat+http"),
        (["--worker", "echo", "--store", "redis://127.0.0.1:9"], {}, "worker --store"),
        (["--worker", "nowhere:Model"], {}, "start in its folder"),
        ([], {"HF_HUB_OFFLINE": "1", "HF_HOME": "/dev/null"}, "local copy"),
        (["--store", "mysql://127.0.0.1:9"], {}, "redis://"),
        (["--store", "redis://127.0.0.1:9?ssl_ca_certs=ca.pem"], {}, "rediss://"),
        (["--worker", "echo", "--tls-cert", "missing.pem"], {}, "No such file"),
        (["--worker", "echo", "--record", "/dev/null/calls"], {}, "Not a directory"),
        (["--worker", "echo", "--processes", "2", "--ice-port-range", "9"], {}, "FIRST-LAST"),
    ],
)
def test_a_mistake_at_start_gets_one_line_that_says_what_to_do(arguments, variables, words, monkeypatch):
    for name, value in ({"DUPLEX_PORT": "0"} | variables).items():
        monkeypatch.setenv(name, value)
    result = run("serve", *arguments)
    (line,) = (line for line in result.stderr.splitlines() if " INFO " not in line)
    assert result.returncode and words in line


def test_someone_elses_variable_is_only_warned_of(tmp_path, monkeypatch):
    monkeypatch.setenv("DUPLEX_WORKER_PORT", "tcp://127.0.0.1:9")  # Kubernetes sets these for its services.
    result = run("units", ROOT / "tests/data/q_see.wav", "--out", tmp_path)
    assert result.returncode == 0 and result.stderr.startswith("warning: there is no variable")


def test_the_backend_page_shows_the_example_that_the_tests_run():
    shown = re.findall(r"```python\n(.*?)```", page("how-to/backend"), re.S)
    assert shown and all(lines in (ROOT / "examples/backend.py").read_text() for lines in shown)


def test_the_frameworks_page_shows_the_examples_that_the_tests_run():
    examples = [path.read_text() for path in (ROOT / "examples/frameworks").glob("*.*")]
    shown = re.findall(r"```(?:python|js)\n(.*?)```", page("frameworks"), re.S)
    assert len(shown) >= 4 and all(any(lines in text for text in examples) for lines in shown)
