"""The gateway inside your own ASGI app. In this folder: uvicorn mounted:app --ws-per-message-deflate false"""

from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Mount, Route

from gateway import Gateway, Settings

gateway = Gateway(Settings(workers=["echo"]))


async def home(request):
    return PlainTextResponse("The call page is at /voice/")


app = Starlette(routes=[Route("/", home), Mount("/voice", gateway.app)], lifespan=gateway.lifespan)
