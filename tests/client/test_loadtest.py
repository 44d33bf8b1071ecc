"""The load test must see what is planted, and nothing where nothing is."""

import asyncio
import json
import signal
import subprocess
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
from websockets.asyncio.client import connect
from websockets.asyncio.server import serve

from duplex_codecs.pcm import AudioFormat, to_wav
from gateway.base.tasks import race
from gateway.client.dialects import CLIENT_DIALECTS
from gateway.client.loadtest.capacity import find_capacity
from gateway.client.loadtest.meter import Meter
from gateway.client.loadtest.page import render_page
from gateway.client.loadtest.report import ALWAYS, make_report
from gateway.client.loadtest.tally import Tally
from gateway.client.loadtest.track import ScheduledSend
from gateway.models.echo import Echo
from tests.support import stand_ins
from tests.support.clients import b64
from tests.support.media import DATA, level
from tests.support.model_servers import VllmOmni
from tests.support.models import Answerer, Witness
from tests.support.servers import COMMAND, free_port, gateway_for, run, until

SAMPLE = Path(__file__).parents[2] / "examples/question.mp4"


async def replay(server, *flags, file=SAMPLE):
    result = await asyncio.to_thread(
        run, "replay", file, "--url", server.url, "--json", "-", "--ramp", 0, *flags
    )
    assert result.stdout, result.stderr
    return json.loads(result.stdout) | {"status": result.returncode}


@pytest.mark.parametrize("way", [*CLIENT_DIALECTS, "webrtc"])
async def test_a_healthy_gateway_loses_nothing_in_any_dialect(way):
    model = Witness()
    flags = (
        ["--transport", way, "--duration", 3]
        if way == "webrtc"
        else ["--dialect", way, "--duration", 14, "--speed", 10, "--jitter", 5]
    )
    async with gateway_for(model) as server:
        # On a busy machine units come late, which is not what is tested here. One dialect cannot tell.
        may_be_late = [] if way == "minicpm" else ["--threshold", "late_units=100"]
        report = await replay(server, "--sessions", 3, *may_be_late, *flags)
    assert (report["sessions_completed"], report["lost_samples"], report["repeated_samples"]) == (3, 0, 0)
    assert (report["status"], report["errors"], report["broken"]) == (0, {}, [])
    assert (report["latency_ms"]["round_trip"] is None) == (way == "minicpm")
    if way != "webrtc":
        assert len(model.units) == 3 * 14 and all(unit.base and unit.composite for unit in model.units)


async def test_a_300_ms_worker_shows_as_worker_time_and_breaks_a_threshold():
    async with gateway_for(Echo(delay_ms=300)) as server:
        report = await replay(server, "--duration", 3, "--threshold", "round_trip.p50=250")
    worker, whole = (report["latency_ms"][stage]["p50"] for stage in ("worker", "round_trip"))
    assert whole > worker >= 299
    assert report["status"] == 1 and report["broken"][0].startswith("round_trip.p50 is")


async def test_a_server_that_does_not_keep_up_fails_and_the_first_line_says_so(tmp_path):
    async with gateway_for(Echo(delay_ms=1500)) as server:
        flags = "--url", server.url, "--duration", 4, "--json", tmp_path / "r", "--html", tmp_path / "page"
        result = await asyncio.to_thread(run, "replay", SAMPLE, *flags)
    verdict = json.loads((tmp_path / "r").read_text())["verdict"]
    assert result.returncode == 1 and result.stdout.startswith(verdict)
    assert verdict in (tmp_path / "page").read_text().replace("&#x27;", "'")
    assert verdict.startswith("Failed: the server did not keep up") and "went to the worker" in verdict


class Faulty(Echo):
    def __init__(self, fault):
        super().__init__()
        self._fault = fault

    async def listen(self, unit):
        fault = self._fault if unit.index == 1 else None
        await asyncio.sleep(1.6 if fault == "stall" else 0)
        async for envelope in super().listen(unit):
            for _ in range({"skip": 0, "repeat": 2}.get(fault, 1)):
                yield envelope | ({"audio": unit.pcm[200:]} if fault == "clip" else {})


@pytest.mark.parametrize(
    ("fault", "lost", "repeated"),
    [("skip", 16_000, 0), ("clip", 100, 0), ("repeat", 0, 16_000), ("stall", 0, 0)],
)
async def test_faults_planted_in_the_worker_are_reported(fault, lost, repeated):
    async with gateway_for(Faulty(fault)) as server:
        report = await replay(server, "--duration", 3, "--speed", 1 if fault == "stall" else 10)
    assert (report["lost_samples"], report["repeated_samples"], report["status"]) == (
        lost,
        repeated,
        fault != "stall",
    )
    assert fault != "stall" or (report["late_units"] >= 1 and report["underruns"] == 1)


@asynccontextmanager
async def meddler(server, copies):
    """Passes a call on, with that many copies of its first audio delta."""

    async def join(near):
        pending = [copies]

        async def pump(source, target):
            async for text in source:
                for _ in range(pending.pop() if pending and '"sample_offset":0' in text else 1):
                    await target.send(text)

        async with connect(server.url + near.request.path) as far:
            await race(pump(near, far), pump(far, near))

    async with serve(join, "127.0.0.1", 0) as listener:
        yield SimpleNamespace(url=f"ws://127.0.0.1:{listener.sockets[0].getsockname()[1]}")


@pytest.mark.parametrize(("copies", "name"), [(0, "lost_samples"), (2, "repeated_samples")])
async def test_faults_planted_on_the_wire_are_reported_for_any_model(copies, name):
    async with gateway_for(Answerer()) as server, meddler(server, copies) as between:
        report = await replay(between, "--speed", 10)
    assert (
        report[name] == pytest.approx(16_000, abs=50) == report["lost_samples"] + report["repeated_samples"]
    )


@pytest.mark.parametrize("transport", ["ws", "webrtc"])
async def test_a_recording_is_replayed_with_its_question_and_its_interruption(transport):
    async with gateway_for(model := Answerer()) as server:
        report = await replay(server, "--transport", transport, file=DATA / "version-1.mcap")
    assert (report["sessions_completed"], len(model.prompts), report["errors"]) == (1, 1, {})
    assert report["latency_ms"]["first_audio"]["p50"] > 300  # Voice detection waits 500 ms.
    assert transport == "ws" or report["latency_ms"]["interrupt"]["count"] == 1


@pytest.mark.parametrize(("kind", "dialect"), [(VllmOmni, "vllm-omni"), (stand_ins.MiniCpm, "minicpm")])
async def test_a_model_server_is_loaded_directly_and_what_it_cannot_tell_is_null(kind, dialect):
    async with kind().running() as model:
        server = SimpleNamespace(url=model.url.partition("+")[2])
        report = await replay(
            server, "--dialect", dialect, "--speed", 10, "--reference-audio", DATA / "q_see.wav"
        )
    assert (report["sessions_completed"], report["errors"]) == (1, {})
    assert [report[name] for name in ("lost_samples", "late_units", "shed_frames")] == [None] * 3


async def test_failures_are_counted_by_code():
    async with gateway_for(Echo(), slots=1, max_waiting=1) as server:
        report = await replay(server, "--sessions", 3, "--duration", 1)
    assert (report["sessions_completed"], report["sessions_queued"], report["errors"]) == (
        2,
        1,
        {"queue_full": 1},
    )
    report = await replay(SimpleNamespace(url=f"ws://127.0.0.1:{free_port()}"), "--duration", 1)
    assert (report["status"], report["errors"], report["lost_samples"]) == (1, {"connect_failed": 1}, None)


async def test_a_stall_of_its_own_is_flagged_and_ctrl_c_still_gives_the_report(tmp_path):
    model, page = Witness(), tmp_path / "report.html"
    async with gateway_for(model) as server:
        flags = ["--url", server.url, "--duration", "600", "--json", "-", "--html", page]
        with subprocess.Popen([COMMAND, "replay", SAMPLE, *flags], stdout=subprocess.PIPE) as process:
            await until(lambda: model.units, 60)
            process.send_signal(signal.SIGSTOP)
            await asyncio.sleep(0.6)
            process.send_signal(signal.SIGCONT)
            await until(lambda: len(model.units) > 2)
            process.send_signal(signal.SIGINT)
            report = json.loads((await asyncio.to_thread(process.communicate))[0])
    assert (
        report["stopped_early"]
        and report["fell_behind"]
        and report["units"]
        and report["sessions_failed"] == 0
    )
    assert process.returncode == 130 and "<svg" in page.read_text() and "http" not in page.read_text()


@pytest.mark.parametrize("holds", [0, 1, 7, 100])
async def test_the_capacity_search_names_the_number_and_what_broke(holds):
    async def run_with(sessions):
        tally = Tally()
        tally.counts["lost_samples"] = int(sessions > holds)
        return make_report(tally, sessions, ALWAYS, {}, False)

    found = (await find_capacity(run_with, 2))["capacity"]
    assert 0.9 * holds <= found["sessions"] <= holds and "lost_samples is 1" in found["limit"]


def test_times_count_from_the_schedule():
    tally = Tally()
    meter = Meter(tally, AudioFormat("pcm16", 16_000), 1, on_track=False)
    meter.sent(ScheduledSend(0, (), 16_000, "speech_ended"), due_at=10)
    timings = {"queue_ms": 50, "worker_ms": 300, "round_trip_ms": 360, "shed_frames": 2}
    meter.received({"type": "gateway.unit", "index": 0, "start_ms": 0, "end_ms": 1000, **timings}, 10.4)
    meter.received({"type": "response.output_audio.delta", "delta": b64(level(1))}, 11.5)
    meter.sent(ScheduledSend(0, (), 0, "interrupted"), due_at=12)
    meter.received({"type": "response.done", "response": {"status": "cancelled"}}, 12.03)
    meter.received({"type": "error", "error": {"code": "<b>", "message": "<script>"}}, 13)
    report = make_report(tally, 1, {}, {"waiting.p50": 1}, False)
    medians = {stage: taken["p50"] for stage, taken in report["latency_ms"].items() if taken}
    assert medians == {
        "round_trip": 400,
        "gateway": 50,
        "queue": 50,
        "worker": 300,
        "first_audio": 1500,
        "interrupt": 30,
    }
    assert (report["shed_frames"], report["broken"]) == (2, ["waiting.p50 is unknown"])
    assert "<script>" not in render_page(report, tally, "<script>")


@pytest.mark.parametrize(("reached_ms", "first_audio_ms"), [(1000, []), (5000, [250])])
def test_audio_from_a_model_that_has_not_reached_the_turn_is_not_its_answer(reached_ms, first_audio_ms):
    meter = Meter(tally := Tally(), AudioFormat("pcm16", 16_000), 1, False)
    meter.sent(ScheduledSend(5, (), 5 * 16_000, "speech_ended"), 5)
    times = {"round_trip_ms": 1, "queue_ms": 0, "worker_ms": 1, "start_ms": 0, "end_ms": reached_ms}
    meter.received({"type": "gateway.unit", "index": 0, "shed_frames": 0, **times}, 5.1)
    meter.received({"type": "response.output_audio.delta", "delta": b64(level(1))}, 5.25)
    assert list(tally.timings["first_audio"][1::2]) == first_audio_ms


def test_a_unit_cut_short_is_timed_from_the_commit_and_not_from_its_last_sample():
    meter = Meter(tally := Tally(), AudioFormat("pcm16", 24_000), 1, False)
    meter.sent(ScheduledSend(0.5, (), 8000, None), 0.5)
    meter.sent(ScheduledSend(2, (), 0, "asked"), 2)
    times = {"round_trip_ms": 1, "queue_ms": 0, "worker_ms": 1, "start_ms": 0, "end_ms": 500}
    meter.received({"type": "gateway.unit", "index": 0, "shed_frames": 0, **times}, 2.25)
    assert (tally.timings["round_trip"][1], tally.counts["late_units"]) == (250, 0)


async def test_first_audio_is_timed_in_a_dialect_that_sends_whole_units(tmp_path):
    file = tmp_path / "word.wav"
    file.write_bytes(to_wav(level(5000, 0.2) + level(0, 1.3) + level(5000, 0.4), 16_000))
    async with gateway_for(Echo()) as server:
        report = await replay(server, "--dialect", "vllm-omni", file=file)
    assert report["latency_ms"]["first_audio"]["p50"] >= 790  # The rest of the word's unit.
