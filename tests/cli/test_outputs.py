"""No slip of the hand costs a file or shows a secret."""

import asyncio
import shutil
from pathlib import Path

import pytest

from gateway.models.echo import Echo
from tests.support.clients import client
from tests.support.media import DATA
from tests.support.servers import command, free_port, gateway_for, run

RECORDING, SPEECH = DATA / "version-1.mcap", DATA / "q_story.wav"


@pytest.fixture
def nowhere():
    return f"ws://127.0.0.1:{free_port()}"


@pytest.mark.parametrize(("name", "flag"), [("call", "--out"), ("export", "--out"), ("replay", "--html")])
def test_no_command_writes_over_its_input_a_recording_or_a_folder(tmp_path, name, flag, nowhere):
    file, url = Path(shutil.copy(RECORDING, tmp_path)), [] if name == "export" else ["--url", nowhere]
    assert "input itself" in run(name, file, flag, file, *url).stderr
    assert "is a recording" in run(name, RECORDING, flag, file, *url).stderr
    refusal = "holds other files" if name == "export" else "is a folder"
    assert refusal in run(name, RECORDING, flag, tmp_path, *url).stderr
    assert file.read_bytes() == RECORDING.read_bytes()


def test_json_before_a_list_of_inputs_does_not_take_the_first(tmp_path, nowhere):
    first = Path(shutil.copy(SPEECH, tmp_path))
    assert "one more input" in run("replay", "--url", nowhere, "--json", first, SPEECH).stderr
    assert first.read_bytes() == SPEECH.read_bytes()


@pytest.mark.parametrize(("earlier_run", "name"), [(False, "0000.wav"), (True, "2024.wav")])
def test_units_leaves_other_peoples_numbered_files_alone(tmp_path, earlier_run, name):
    if earlier_run:
        run("units", SPEECH, "--out", tmp_path)
    theirs = Path(shutil.copy(SPEECH, tmp_path / name))
    assert "another folder" in run("units", SPEECH, "--out", tmp_path).stderr
    assert theirs.read_bytes() == SPEECH.read_bytes()


def test_units_replaces_an_earlier_run_unless_it_reads_from_it(tmp_path):
    run("units", SPEECH, "--out", tmp_path)
    assert "another folder" in run("units", tmp_path / "0001.wav", "--out", tmp_path).stderr
    assert run("units", DATA / "q_see.wav", "--out", tmp_path).returncode == 0
    assert sorted(file.name for file in tmp_path.iterdir()) == ["0000.wav", "0001.wav", "contact-sheet.jpg"]


async def test_a_refused_call_leaves_its_output_file_as_it_was(tmp_path):
    out = Path(shutil.copy(SPEECH, tmp_path))
    async with gateway_for(Echo(), slots=1, max_waiting=0) as server, client(server):
        result = await asyncio.to_thread(run, "call", SPEECH, "--url", server.url, "--out", out)
    assert "queue_full" in result.stderr and out.read_bytes() == SPEECH.read_bytes()


@pytest.mark.parametrize("transport", ["ws", "webrtc"])
def test_an_unreachable_gateway_is_explained_without_its_password(tmp_path, transport, nowhere):
    def complaint(url):
        return run("call", SPEECH, "--transport", transport, "--url", url).stderr

    absent = complaint(nowhere.replace("//", "//me:sesame@"))
    assert "is the gateway running" in absent and "sesame" not in absent
    with command(tmp_path, "serve", "--worker", "echo", "--self-signed") as server:
        assert "SSL_CERT_FILE" in complaint(f"wss://{server.address}")
