"""Sessions, the inbox, the audit reader and the embedded server."""

from ..core.events import Event
from ..core.inbox import OpenRequest
from .client import Client, Sent
from .deciding import Receipt
from .errors import NotFound, NoWorker, Refused
from .streaming import Discard, Text
from .waiting import Turn

__all__ = [
    "Client",
    "Discard",
    "Event",
    "NoWorker",
    "NotFound",
    "OpenRequest",
    "Receipt",
    "Refused",
    "Sent",
    "Text",
    "Turn",
]
