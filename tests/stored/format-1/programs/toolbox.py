"""A write whose first reply is lost, so that its outcome is unknown."""

import asyncio

from lab.harness import ToolContext, tool


@tool(timeout=1)
async def send_invoice(customer: str, context: ToolContext) -> str:
    """Send an invoice."""
    ledger = context.workspace / "sent.txt"
    is_first = not ledger.exists()
    with ledger.open("a") as file:
        file.write(f"{customer} {context.operation_id}\n")
    if is_first:
        await asyncio.sleep(60)
    return "Sent."
