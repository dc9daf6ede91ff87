"""The ceiling: an aiohttp handler on uvloop that reads the body and sends fixed bytes."""

import sys

import uvloop
from aiohttp import web


async def handle(request):
    await request.read()
    return web.Response(body=b'{"choices": []}', content_type="application/json")


app = web.Application(client_max_size=2**26)
app.router.add_post("/{path:.*}", handle)
web.run_app(
    app,
    host="127.0.0.1",
    port=int(sys.argv[1]),
    access_log=None,
    print=None,
    loop=uvloop.new_event_loop(),
)
