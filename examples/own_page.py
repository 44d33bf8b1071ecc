"""A site with a call of its own. It keeps the gateway's key, and gives each visitor a client secret.

DUPLEX_API_KEY=choose-a-key uvicorn own_page:app --app-dir examples --port 9000
"""

import os

import httpx
from starlette.applications import Starlette
from starlette.responses import HTMLResponse, PlainTextResponse
from starlette.routing import Route

GATEWAY = os.environ.get("GATEWAY", "http://127.0.0.1:8000")
PAGE = """<!doctype html>
<button>Call</button> <video width="320"></video> <p></p>
<script type="module">
  import { DuplexCall } from "GATEWAY/client.js";

  const fetchSecret = async () => (await fetch("/secret", { method: "POST" })).text();
  const call = new DuplexCall({ key: fetchSecret, video: document.querySelector("video") });
  const show = (text) => { document.querySelector("p").textContent = text; };
  call.on("caption", ({ text }) => show(text));
  call.on("notice", ({ message }) => show(message));
  call.on("ended", (cause) => show(cause?.message ?? "Goodbye."));
  document.querySelector("button").onclick = () => {
    if (call.state !== "idle") return call.hangUp();
    call.start();
    call.send({ type: "response.create" }); // The model greets first.
  };
</script>"""


async def page(request):
    return HTMLResponse(PAGE.replace("GATEWAY", GATEWAY))


async def secret(request):
    """A real site checks here who the visitor is."""
    session = {"type": "realtime", "instructions": "You are a museum guide."}
    async with httpx.AsyncClient() as http:
        minted = await http.post(
            f"{GATEWAY}/v1/realtime/client_secrets",
            headers={"Authorization": f"Bearer {os.environ['DUPLEX_API_KEY']}"},
            json={"session": session, "gateway": {"locked": True, "one_call": True}},
        )
    return PlainTextResponse(minted.raise_for_status().json()["value"])


app = Starlette(routes=[Route("/", page), Route("/secret", secret, methods=["POST"])])
