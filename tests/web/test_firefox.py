"""A conversation in Debian's Firefox, driven over WebDriver BiDi."""

import asyncio
import itertools
import json
import os
import subprocess
from contextlib import ExitStack, asynccontextmanager

import psutil
import pytest
from websockets.asyncio.client import connect

from duplex_codecs.pcm import to_wav
from tests.support.clients import b64
from tests.support.media import rms, speech
from tests.support.models import Answerer
from tests.support.servers import free_port, gateway_for, until
from tests.support.stores import wait_for_port

PREFERENCES = {
    "media.navigator.streams.fake": True,
    "media.navigator.permission.disabled": True,
    "media.autoplay.default": 0,
    "media.peerconnection.ice.obfuscate_host_addresses": False,  # As once a user has allowed the microphone.
    "media.cubeb.sandbox": False,
}
# Firefox's own fake microphone only hums.
MICROPHONE = """const context = new AudioContext(), out = context.createMediaStreamDestination();
const open = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
navigator.mediaDevices.getUserMedia = async (asked) => asked.audio ? out.stream : open(asked);
window.speak = async (wav) => {
    const buffer = await context.decodeAudioData(Uint8Array.from(atob(wav), (c) => c.charCodeAt(0)).buffer);
    const source = new AudioBufferSourceNode(context, { buffer });
    source.connect(out);
    source.start();
};"""


@asynccontextmanager
async def firefox(folder, url):
    """Yields a function that runs a script in the page, again and again until its value is true."""
    (folder / "user.js").write_text(
        "".join(f"user_pref({json.dumps(k)}, {json.dumps(v)});\n" for k, v in PREFERENCES.items())
    )
    port, sound = free_port(), f"/tmp/duplex-pulse-{os.getpid()}"
    env = os.environ | {"HOME": str(folder), "XDG_RUNTIME_DIR": str(folder), "PULSE_SERVER": f"unix:{sound}"}
    modules = ["-L", "module-null-sink", "-L", f"module-native-protocol-unix auth-anonymous=1 socket={sound}"]
    with ExitStack() as stack:
        for program in (
            ["pulseaudio", "-n", "--exit-idle-time=-1", "--disable-shm", *modules],
            ["firefox-esr", "--headless", "--profile", folder, "--remote-debugging-port", str(port)],
        ):
            stack.callback(
                stack.enter_context(subprocess.Popen(program, env=env, stderr=subprocess.DEVNULL)).terminate
            )
        await asyncio.to_thread(wait_for_port, port, 90)
        async with connect(f"ws://127.0.0.1:{port}/session") as socket:
            ids = itertools.count()

            async def command(method, **params):
                await socket.send(json.dumps({"id": next(ids), "method": method, "params": params}))
                answer = json.loads(await socket.recv())
                assert answer["type"] == "success", answer
                return answer["result"]

            async def wait_for(script):
                async with asyncio.timeout(60):
                    while True:
                        ran = await command(
                            "script.evaluate", expression=script, target=tab, awaitPromise=True
                        )
                        assert ran["type"] == "success", ran
                        if value := ran["result"].get("value"):
                            return value
                        await asyncio.sleep(0.1)

            await command("session.new", capabilities={})
            tab = {"context": (await command("browsingContext.create", type="tab"))["context"]}
            await command("browsingContext.navigate", url=url, wait="complete", **tab)
            yield wait_for


@pytest.mark.parametrize("transport", ["WebSocket", "WebRTC"])
async def test_a_conversation_on_the_loopback_default(tmp_path, transport):
    async with gateway_for(model := Answerer()) as server, firefox(tmp_path, server.http) as page:
        await page(
            f"{MICROPHONE}; document.querySelector('[value={transport.lower()}]').click(); start.click(); 1"
        )
        assert transport in await page("facts.textContent")
        await page(f"speak('{b64(to_wav(speech('colour'), 16_000))}').then(() => 1)")
        await page("document.getElementById('level-model').value > 0.5")
        await page("captions.textContent.includes('Second sentence')")
        sockets = psutil.Process().net_connections()
        beyond_loopback = [each for each in sockets if each.laddr.ip != "127.0.0.1"]
        assert [each.raddr.ip for each in beyond_loopback] == ["192.0.2.1"] * (transport == "WebRTC")
        await page("start.click(); 1")
        await until(lambda: not server.registry.calls)
    assert any(unit.composite for unit in model.units) and max(rms(unit.pcm) for unit in model.units) > 1000
