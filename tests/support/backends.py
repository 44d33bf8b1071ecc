"""What a tenant's backend has: a key, secrets, a side channel, and a place for webhooks."""

import json

import httpx
from standardwebhooks import Webhook
from starlette.responses import Response
from starlette.routing import Route

from tests.support.clients import client
from tests.support.stand_ins import StandIn

SECRET = "whsec_c2VjcmV0LW9mLXRoZS10ZXN0cw=="


class Receiver(StandIn):
    """It answers with each of `statuses`, and then with 200."""

    URL = "http://127.0.0.1:{}/hook"

    def __init__(self, *statuses):
        super().__init__(statuses=list(statuses), events=[], tries=[])

    def routes(self):
        return [Route("/hook", self.hook, methods=["POST"])]

    async def hook(self, request):
        self.tries.append((request.headers, body := await request.body()))
        if self.statuses:
            return Response(status_code=self.statuses.pop(0))
        self.events.append(Webhook(SECRET).verify(body, dict(request.headers)))
        return Response()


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
