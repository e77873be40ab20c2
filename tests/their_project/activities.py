"""A team's own activities, in a module with the same name as one of Retinue's folders."""

from dataclasses import dataclass

from temporalio import activity
from temporalio.exceptions import ApplicationError

effects = []


@dataclass
class Shipment:
    order: int
    carrier: str


@activity.defn
async def ship(order: int, carrier: str) -> Shipment:
    effects.append(f"ship {order}")
    if order == 0:
        raise ApplicationError("There is no such order.", type="ToolError")
    if order == 13:
        raise ConnectionError("The carrier hung up.")
    return Shipment(order, carrier)
