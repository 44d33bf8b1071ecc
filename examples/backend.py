"""A whole backend: it lets browsers call, runs a tool that they cannot see, and keeps a bill for each tenant.

    python examples/backend.py examples/tenants.toml http://127.0.0.1:8000 9000

It needs the packages `openai`, `starlette` and `uvicorn`. docs/how-to/backend.md goes through it.
"""

import json
import sys
import tomllib
from collections import Counter
from pathlib import Path

import uvicorn
from openai import AsyncOpenAI, InvalidWebhookSignatureError
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

FILE, GATEWAY, PORT = sys.argv[1:]
TENANTS = {
    name: AsyncOpenAI(
        base_url=f"{GATEWAY}/v1", api_key=tenant["keys"][0], webhook_secret=tenant["webhook_secret"]
    )
    for name, tenant in tomllib.loads(Path(FILE).read_text())["tenants"].items()
}
SESSION = {
    "type": "realtime",
    "instructions": "You help the customers of a shop. Greet them, and answer briefly.",
    "tools": [
        {"type": "function", "name": "last_order", "description": "Tells where the caller's order is."}
    ],
}
ORDERS = {"1042": "It left the warehouse today."}
bill, seen = Counter(), set()


async def call(request):
    """A real backend would take the tenant and the customer from the browser's login."""
    terms = {"locked": True, "backend_tools": True, "metadata": {"customer": "1042"}, "max_duration_s": 600}
    gateway = TENANTS[request.path_params["tenant"]]
    secret = await gateway.realtime.client_secrets.create(session=SESSION, extra_body={"gateway": terms})
    return RedirectResponse(f"{GATEWAY}/#key={secret.value}")


async def webhook(request):
    tenant, body = request.path_params["tenant"], await request.body()
    try:
        TENANTS[tenant].webhooks.verify_signature(body, request.headers)
    except (InvalidWebhookSignatureError, ValueError):
        return Response(status_code=401)
    event = json.loads(body)
    if event["id"] in seen:  # A webhook may come twice.
        return Response()
    seen.add(event["id"])
    if event["type"] == "call.started":
        return Response(background=BackgroundTask(attend, TENANTS[tenant], event["data"]))
    bill[tenant] += event["data"]["slot_s"]
    print("bill:", ", ".join(f"{name} {seconds:.0f} s" for name, seconds in bill.items()), flush=True)
    return Response()


async def attend(gateway, call, greets=True):
    async with gateway.realtime.connect(call_id=call["id"]) as channel:
        if greets:
            await channel.response.create()
        async for event in channel:
            if event.type == "response.function_call_arguments.done":
                result = ORDERS.get(call["metadata"]["customer"], "There is no order.")
                item = {"type": "function_call_output", "call_id": event.call_id, "output": result}
                await channel.conversation.item.create(item=item)
                await channel.response.create()
            elif event.type == "session.closed":
                break
    if event.type == "session.closed" and event.reason == "moved":  # Its gateway is being restarted.
        await attend(gateway, call, greets=False)


routes = [Route("/{tenant}/call", call), Route("/{tenant}/webhook", webhook, methods=["POST"])]
uvicorn.run(Starlette(routes=routes), port=int(PORT), log_level="warning")
