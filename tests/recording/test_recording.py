import asyncio
import errno
import os
import random

import av
import numpy as np
import pytest
from mcap.reader import make_reader

from duplex_codecs import MediaError
from gateway import read_call
from gateway.client import script
from gateway.models.echo import Echo
from gateway.recording import archive, records
from gateway.recording.reader import read_recording
from tests.support.clients import b64, client, run_tools
from tests.support.media import DATA, level, near, noise, opened, rms, shape, silence, solid, speech, tone
from tests.support.models import WEATHER, Agent, Answerer, Witness
from tests.support.peers import rtc_client
from tests.support.servers import command, gateway_for, run, until

VERSION_1 = DATA / "version-1.mcap"


def of_kind(path, kind):
    return [record for _, record in read_recording(path) if isinstance(record, kind)]


def contents(units):
    return [(unit.pcm, unit.base, unit.composite) for unit in units]


def written_units(folder):
    def read(path):
        return path.read_bytes() if path.exists() else None

    return [
        (wav.read_bytes()[44:], read(wav.with_suffix(".base.jpg")), read(wav.with_suffix(".composite.jpg")))
        for wav in sorted(folder.glob("*.wav"))
    ]


@pytest.mark.parametrize("kind", [Witness, Answerer])
async def test_units_call_and_replay_give_the_units_of_the_original_call(tmp_path, kind):
    model, again, chance = kind(), kind(), random.Random(1)
    sound = silence(0.7) + speech("colour") + silence(1.3) + speech("see") + silence(0.9)
    async with gateway_for(model, record=tmp_path / "calls") as server, client(server) as call:
        # A spoken reply would make the start of the next turn depend on the clock, through the echo guard.
        await call.configure(output_modalities=["audio" if kind is Witness else "text"])
        for at in range(0, len(sound), 4000):
            extra = {"composite": b64(solid("blue"))} if at == 40_000 else {}
            await call.frame(solid((chance.randrange(255), 0, 0)), **extra)
            await call.append(sound[at : at + 4000], 1400)
            if at in (12_000, 100_000):
                await call.send(
                    "input_audio_buffer.commit" if kind is Witness else "input_audio_buffer.clear"
                )
        await call.finish()
    (recording,) = (tmp_path / "calls").iterdir()
    assert run("units", recording, "--out", tmp_path / "units").returncode == 0
    assert written_units(tmp_path / "units") == contents(model.units) and len(model.units) > 6
    async with gateway_for(again) as server:
        result = await asyncio.to_thread(run, "call", recording, "--url", server.url)
        assert result.returncode == 0 and contents(again.units) == contents(model.units)
        again.units.clear()
        result = await asyncio.to_thread(run, "replay", recording, "--url", server.url)
        assert result.returncode == 0 and contents(again.units) == contents(model.units)


async def test_a_call_with_short_steps_opens_in_units_export_and_replay(tmp_path):
    model, again = Witness(step_ms=80), Witness(step_ms=80)
    async with gateway_for(model, record=tmp_path / "calls") as server, client(server) as call:
        await call.configure()
        for at in range(0, 2000, 200):
            await call.frame(solid((at // 10, 0, 0)), timestamp_ms=at)
        await call.append(noise(2.5))
        await call.finish()
    (recording,) = (tmp_path / "calls").iterdir()
    assert run("units", recording, "--out", tmp_path / "units").returncode == 0
    assert written_units(tmp_path / "units") == contents(model.units) and len(model.units) == 32
    assert [unit.index for unit in model.units if unit.composite] == [12, 24]
    assert run("export", recording, "--out", tmp_path / "call.mp4").returncode == 0
    with av.open(tmp_path / "call.mp4") as video:
        assert video.duration >= 2.5 * av.time_base and video.streams.video
    async with gateway_for(again) as server:
        result = await asyncio.to_thread(run, "replay", recording, "--url", server.url)
    assert result.returncode == 0 and contents(again.units) == contents(model.units)


async def test_a_webrtc_call_is_recorded_too(tmp_path):
    model = Witness()
    async with gateway_for(model, record=tmp_path / "calls") as server, rtc_client(server) as call:
        for _ in range(11):
            await call.frame(solid("red", (160, 120)))
            await call.append(tone(0.2))
        await call.send("session.close")
        await call.next("session.closed")
    run("units", *(tmp_path / "calls").iterdir(), "--out", tmp_path)
    units = written_units(tmp_path)
    assert [unit[0] for unit in units] == [unit.pcm for unit in model.units]
    assert near(opened(units[1][1]).getpixel((9, 9)), (255, 0, 0)) and units[1][2]


class Secretive(Echo):
    async def listen(self, unit):
        yield {
            "payload": {"audio": unit.pcm, "text": "public"},
            "metadata": {"internal": {"x": "classified"}},
        }


async def test_it_is_plain_mcap_with_a_version_and_no_secret(tmp_path):
    settings = {"record": tmp_path, "api_keys": ["sesame"]}
    async with (
        gateway_for(Secretive(), **settings) as server,
        client(server, "/v1/realtime?resumable=1&token=sesame") as call,
    ):
        await call.configure(instructions="Be kind.")
        await call.append(noise(2))
        await call.finish()
    (path,) = tmp_path.iterdir()
    with path.open("rb") as file:
        reader = make_reader(file)
        assert [entry.metadata["version"] for entry in reader.iter_metadata()] == ["1"]
        assert {channel.topic for channel in reader.get_summary().channels.values()} == set(
            records.TOPICS.values()
        )
    assert b"".join(said.pcm for said in of_kind(path, records.OutputSpeech)) == noise(2)
    assert [timing.index for timing in of_kind(path, records.Timing)] == [0, 1]
    secrets = (b"sesame", b"classified", call.events[0]["resume_token"].encode())
    assert b"Be kind." in path.read_bytes() and not any(secret in path.read_bytes() for secret in secrets)
    assert path.stat().st_mode & 0o077 == 0


async def test_after_a_kill_it_opens_with_what_was_heard(tmp_path):
    with command(tmp_path, "serve", "--worker", "echo", "--record", tmp_path / "calls") as server:
        async with client(server) as call:
            await call.configure()
            await call.append(noise(3))
            await until(lambda: sum(file.stat().st_size for file in (tmp_path / "calls").iterdir()) > 192_000)
            server.kill()
    assert b"".join(
        heard.pcm for heard in of_kind(*(tmp_path / "calls").iterdir(), records.InputAudio)
    ) == noise(3)


def test_a_recording_cut_anywhere_gives_what_came_before_or_a_named_error(tmp_path):
    whole, everything, path = VERSION_1.read_bytes(), list(read_recording(VERSION_1)), tmp_path / "cut.mcap"
    for length in random.Random(0).sample(range(2000, len(whole)), 60):
        path.write_bytes(whole[:length])
        found = list(read_recording(path))
        assert found == everything[: len(found)]
    for damaged, words in (
        (whole[:40], "holds no call"),
        (whole.replace(b"version\1\0\0\0001", b"version\1\0\0\0009"), "upgrade"),
    ):
        path.write_bytes(damaged)
        with pytest.raises(MediaError, match=words):
            list(read_recording(path))


@pytest.mark.logs_error("recording stopped")
async def test_a_full_disk_stops_the_recording_and_not_the_call(tmp_path, monkeypatch, caplog):
    # Every write to this device fails with ENOSPC.
    full = type("FullDisk", (), vars(os) | {"open": lambda *_: os.open("/dev/full", os.O_WRONLY)})
    monkeypatch.setattr(archive, "os", full)
    async with gateway_for(Echo(), record=tmp_path) as server, client(server) as call:
        await call.configure()
        await call.append(level(1))
        await until(lambda: "recording stopped" in caplog.text)
        await call.append(level(2))
        await call.finish()
    assert call.audio() == level(1) + level(2) and caplog.text.count(os.strerror(errno.ENOSPC)) == 1


async def test_the_cap_deletes_the_oldest_recordings_and_nothing_else(tmp_path):
    oldest, older = (tmp_path / f"202{year}-01-01T00-00-00Z_call_0.mcap" for year in (0, 1))
    for path in (oldest, older, mine := tmp_path / "1999 mine.mcap"):
        path.write_bytes(bytes(400_000))
    async with gateway_for(Echo(), record=tmp_path, record_max_mb=1) as server, client(server) as call:
        await call.configure()
        await call.append(level(1, 5))
        await call.finish()
    assert (oldest.exists(), older.exists(), mine.exists(), len(list(tmp_path.iterdir()))) == (
        False,
        True,
        True,
        3,
    )


def test_version_1_opens_whole():
    found = [record for _, record in read_recording(VERSION_1)]
    assert {type(record) for record in found} == set(records.TOPICS)
    assert b"".join(r.pcm for r in found if isinstance(r, records.InputAudio)).startswith(
        silence(0.4) + speech("see")
    )
    assert near(opened(of_kind(VERSION_1, records.InputFrame)[0].image).getpixel((80, 60)), (255, 0, 0))
    assert found[-1] == records.Event("ended", {"reason": "client_closed"})


def test_export_has_the_camera_both_voices_and_captions(tmp_path):
    assert run("export", VERSION_1, "--out", tmp_path / "call é.mp4").returncode == 0
    with read_call(VERSION_1) as timeline:
        (question,), answer = timeline.user.captions, timeline.model.captions[0]
    with av.open(tmp_path / "call é.mp4") as video:
        sound = np.concatenate([frame.to_ndarray()[0] for frame in video.decode(audio=0)])
        video.seek(0)
        pictures = [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]

    def loudness(start_s):
        return rms((sound[int(24_000 * start_s) :][:9600] * 32767).astype("<i2").tobytes())

    assert loudness(0) < 100 < 1000 < min(loudness(0.6), loudness(answer.start_s))
    assert "see" in question.text.lower() and timeline.model.end_s < answer.start_s + 1  # It was interrupted.
    during = pictures[int(10 * answer.start_s) + 2]
    assert (
        near(during[270, 480], (255, 0, 0), 20) and during[612:640].max() > 200 > pictures[0][612:640].max()
    )


def test_export_refuses_other_files_in_one_line(tmp_path):
    (tmp_path / "photo.jpg").write_bytes(shape("red"))
    result = run("export", tmp_path / "photo.jpg", "--out", tmp_path / "out.mp4")
    assert (
        "not a recording" in result.stderr
        and result.stderr.count("\n") == 1
        and not (tmp_path / "out.mp4").exists()
    )


def test_a_burst_is_replayed_in_real_time_and_a_pause_is_kept(monkeypatch):
    second, commit = records.InputAudio(level(1)), records.Control("commit")
    recorded = [(0, second), (0, second), (0, second), (1, second), (1.5, commit), (7, second)]
    monkeypatch.setattr(script, "read_recording", lambda _: recorded)
    steps = list(script.recorded_script(None))
    assert [round(steps[at].due_s, 2) for at in (49, 149, 199, 200, 201, 250)] == [1, 3, 4, 4.5, 9.02, 10]


async def test_audio_is_recorded_as_it_comes_and_not_when_its_unit_closes(tmp_path):
    async with gateway_for(Echo(), record=tmp_path) as server, client(server) as call:
        await call.configure()
        await call.append(level(1, 1.5), 640)
        await call.finish()
    (recording,) = tmp_path.iterdir()
    assert [len(heard.pcm) for heard in of_kind(recording, records.InputAudio)] == [3200] * 15


async def test_tools_calls_and_results_are_recorded(tmp_path):
    async with gateway_for(Agent(reply_s=1), record=tmp_path) as server, client(server) as call:
        await call.configure(tools=[WEATHER])
        await call.type("Is it raining in Paris?")
        await run_tools(call, "sunny")
        await call.finish()
    (recording,) = tmp_path.iterdir()
    controls = [control.fields for control in of_kind(recording, records.Control)]
    (made,) = [
        event.fields["tool_call"] for event in of_kind(recording, records.Event) if event.kind == "tool_call"
    ]
    (result,) = [fields for fields in controls if fields.get("role") == "tool"]
    assert controls[0]["tools"][0]["name"] == made["name"] and made["arguments"] == '{"city": "Paris"}'
    assert (result["text"], result["tool_call"]["id"]) == ("sunny", made["id"])
    assert run("export", recording, "--out", tmp_path / "call.mp4").returncode == 0
