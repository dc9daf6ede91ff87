"""A small real service that commits orders, and loses its first reply."""

import asyncio
import contextlib
import sqlite3
import time
from collections.abc import AsyncIterator
from typing import Self

from aiohttp import web


class OrderService:
    def __init__(self, key_lifetime: float) -> None:
        self.url = ""
        self._key_lifetime = key_lifetime
        self._has_lost_a_reply = False
        self._db = sqlite3.connect(":memory:")
        self._db.execute("CREATE TABLE orders (id INTEGER PRIMARY KEY, item, key, made REAL)")

    def count(self) -> int:
        return int(self._db.execute("SELECT count(*) FROM orders").fetchone()[0])

    def _find(self, key: str | None, since: float) -> int | None:
        query = "SELECT id FROM orders WHERE key = ? AND made > ?"
        found = self._db.execute(query, (key, since)).fetchone()
        return int(found[0]) if found else None

    async def _create(self, request: web.Request) -> web.Response:
        key, item = request.headers.get("Idempotency-Key"), await request.text()
        order = self._find(key, time.time() - self._key_lifetime)
        if order is None:
            with self._db:
                insert = "INSERT INTO orders (item, key, made) VALUES (?, ?, ?)"
                order = self._db.execute(insert, (item, key, time.time())).lastrowid
        if not self._has_lost_a_reply:
            self._has_lost_a_reply = True
            await asyncio.Future()  # until the client gives up
        return web.Response(text=f"Order {order} is placed.")

    async def _status(self, request: web.Request) -> web.Response:
        order = self._find(request.match_info["key"], 0)
        return web.Response(text=f"Order {order} is placed.") if order else web.Response(status=404)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[Self]:
        app = web.Application()
        app.add_routes([web.post("/orders", self._create), web.get("/orders/{key}", self._status)])
        runner = web.AppRunner(app, handler_cancellation=True, access_log=None)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            self.url = f"http://127.0.0.1:{runner.addresses[0][1]}/orders"
            yield self
        finally:
            await runner.cleanup()
            self._db.close()
