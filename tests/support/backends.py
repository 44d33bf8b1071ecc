"""What a tenant's backend has: a key, secrets, a side channel, and a place for webhooks."""

import asyncio
import itertools
import json
from contextlib import suppress

import httpx
from standardwebhooks import Webhook
from starlette.responses import Response
from starlette.routing import Route
from websockets.asyncio.client import connect
from websockets.exceptions import WebSocketException

from tests.support.clients import Client, client
from tests.support.stand_ins import StandIn

SECRET = "whsec_c2VjcmV0LW9mLXRoZS10ZXN0cw=="


class Receiver(StandIn):
    """It answers with each of `statuses`, and then with 200."""

    URL = "http://127.0.0.1:{}/hook"

    def __init__(self, *statuses, delay_s=0):
        super().__init__(statuses=list(statuses), events=[], tries=[], delay_s=delay_s)

    def routes(self):
        return [Route("/hook", self.hook, methods=["POST"])]

    async def hook(self, request):
        self.tries.append((request.headers, body := await request.body()))
        await asyncio.sleep(self.delay_s)
        if self.statuses:
            return Response(status_code=self.statuses.pop(0))
        self.events.append(Webhook(SECRET).verify(body, dict(request.headers)))
        return Response()

    @property
    def bills(self):
        return [event["data"] for event in self.events if event["type"] == "call.ended"]


def hooked(folder, url):
    return tenants_file(folder, shop={"webhook_url": url, "webhook_secret": SECRET})


def tenants_file(folder, **tenants):
    """Each tenant's name is also its key, with `-key` after it."""
    tables = {name: {"keys": [f"{name}-key"], **fields} for name, fields in tenants.items()}
    (path := folder / "tenants.toml").write_text(
        "".join(
            f"[tenants.{name}]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in table.items())
            for name, table in tables.items()
        )
    )
    return path


async def ask(server, key, path, body=None):
    async with httpx.AsyncClient(headers={"Authorization": f"Bearer {key}"}, timeout=30) as http:
        return await http.request("GET" if body is None else "POST", server.http + path, json=body)


async def secret(server, key, session=None, **terms):
    return (
        await ask(server, key, "/v1/realtime/client_secrets", {"session": session, "gateway": terms})
    ).json()["value"]


def as_caller(server, key, query="", **options):
    return client(server, f"/v1/realtime?token={key}{query}", **options)


def as_backend(server, key, call, **options):
    return as_caller(server, key, f"&call_id={id_of(call)}", **options)


def id_of(call):
    return call.events[0].get("ticket_id") or call.events[0]["session"]["id"]


async def resume(call, again):
    """`again` is a new socket, which goes on with `call`."""
    last_seq = max(event.get("server_event_seq", 0) for event in call.events)
    tokens = (event.get("resume_token") or event.get("ticket_token") for event in reversed(call.events))
    given = {"session_id": id_of(call), "resume_token": next(filter(None, tokens))}
    await again.send("session.resume", **given, last_received_server_event_seq=last_seq)
    return await again.next("session.resumed")


async def follow(call, key, *servers, timeout_s=30):
    """As client.js does, try until one of the servers resumes the call. Returns whether one has."""
    for server in itertools.islice(itertools.cycle(servers), 4 * timeout_s):
        with suppress(OSError, WebSocketException):
            url = f"{server.url}/v1/realtime?token={key}&resume_call=1"
            again = Client(await connect(url, max_size=None, max_queue=None))
            call.events.append(await resume(call, again))
            call.socket = again.socket
            return True
        await asyncio.sleep(0.25)
    return False
