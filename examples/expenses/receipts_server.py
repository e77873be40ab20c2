"""An MCP server on stdio, with made-up receipts. It knows nothing of Retinue."""

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import BaseModel


class Receipt(BaseModel):
    owner: str
    item: str
    euros: int


RECEIPTS = {
    1: Receipt(owner="ann", item="a taxi", euros=38),
    2: Receipt(owner="ann", item="two hotel nights", euros=290),
    3: Receipt(owner="bob", item="a train ticket", euros=74),
}

server = MCPServer("receipts", log_level="ERROR")


@server.tool()
def find_receipt(receipt: int) -> Receipt:
    """Look up a scanned receipt by its number."""
    if receipt not in RECEIPTS:
        raise ToolError(f"There is no receipt {receipt}.")
    return RECEIPTS[receipt]


@server.tool()
def shred_receipt(receipt: int) -> str:
    """Delete a scanned receipt for good."""
    find_receipt(receipt)
    del RECEIPTS[receipt]
    return f"Receipt {receipt} is deleted."


if __name__ == "__main__":
    server.run()
