"""The helpdesk's tools. Its tickets and records live in this process; yours would call real systems."""

from typing import Literal

from retinue.core import Context, ToolError, tool

PRICES = {"laptop": 999, "monitor": 249, "keyboard": 49}
RECORDS = set(range(1, 100))
TICKETS: dict[str, str] = {}


@tool(permission="tickets.write", idempotent=True)
def open_ticket(ctx: Context, summary: str) -> str:
    """Open a support ticket.

    Args:
        summary: What is wrong.
    """
    # A retry has the same key, so it opens no second ticket.
    TICKETS[ctx.idempotency_key] = summary
    device = ctx.variables.get("device", "device")
    return f"Ticket {ctx.idempotency_key[:6]} is open for your {device}: {summary}"


@tool(permission="prices.read", read_only=True)
def get_price(ctx: Context, product: Literal["laptop", "monitor", "keyboard"]) -> str:
    """Look up the price of a product."""
    return f"A {product} costs ${PRICES[product]} for {ctx.variables['customer']}."


@tool(permission="records.delete")
def delete_record(record_id: int) -> str:
    """Delete a customer record for good."""
    if record_id not in RECORDS:
        raise ToolError(f"There is no record {record_id}.")
    RECORDS.remove(record_id)
    return f"Record {record_id} is deleted."


@tool(read_only=True)
def remember_device(ctx: Context, device: str) -> str:
    """Keep the user's device for later turns."""
    ctx.variables["device"] = device
    return f"Noted: your device is a {device}."
