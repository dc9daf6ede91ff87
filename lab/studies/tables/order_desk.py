"""A toolbox for `lab run`: an order that has no key and cannot be looked up."""

import os

import aiohttp

from lab.harness import tool

TIMEOUT = 0.5


async def post(url: str, item: str, key: str | None = None) -> str:
    headers = {"Idempotency-Key": key} if key else {}
    async with aiohttp.request("POST", url, data=item, headers=headers) as response:
        return await response.text()


@tool(timeout=TIMEOUT)
async def place_order(item: str) -> str:
    """Place an order."""
    return await post(os.environ["ORDER_SERVICE_URL"], item)
