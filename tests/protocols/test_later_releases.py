"""The native link between this release and a later one."""

from websockets.asyncio.client import connect
from websockets.asyncio.server import serve

from duplex import Capabilities, Open, Unit
from duplex.contract import Done
from gateway.protocols import native
from tests.support.clients import client
from tests.support.media import level
from tests.support.models import Answerer
from tests.support.servers import gateway, worker


async def test_the_gateway_ignores_a_later_workers_features_fields_and_messages():
    async def later_worker(socket):
        capabilities = {"features": ["instructions", "smell"], "nose": 1}
        await socket.send(native.encode({"version": 1, "capabilities": capabilities, "taste": 1}))
        async for message in socket:
            if isinstance(request := native.decode_request(message), Unit):
                await socket.send(native.encode({"type": "Scent"}))
                await socket.send(
                    native.encode({"type": "Output", "epoch": 0, "text": "roses", "strength": 1})
                )
                await socket.send(native.encode(Done(request.index)))
            elif isinstance(request, native.Finish):
                return

    async with (
        serve(later_worker, "127.0.0.1", 0) as listener,
        gateway(f"ws://127.0.0.1:{listener.sockets[0].getsockname()[1]}") as server,
        client(server) as call,
    ):
        await call.configure()
        await call.append(level(5))
        await call.finish()
    assert call.events[0]["session"]["capabilities"]["features"] == ["instructions"]
    assert (call.text(), call.errors()) == ("roses", [])


async def test_the_worker_ignores_a_later_gateways_messages():
    async with worker(Answerer()) as served, connect(served.url) as socket:
        assert isinstance(native.decode_hello(await socket.recv()), Capabilities)
        for message in (Open(), {"type": "Scent"}, Unit(7, 0, level(5))):
            await socket.send(native.encode(message))
        assert native.decode_answer(await socket.recv()).index == 7
