"""Sessions, the inbox, the audit reader and the embedded server."""

from ..core.inbox import OpenRequest
from .client import Client, Sent
from .deciding import Receipt
from .errors import NotFound, NoWorker, Refused
from .waiting import Turn

__all__ = ["Client", "NoWorker", "NotFound", "OpenRequest", "Receipt", "Refused", "Sent", "Turn"]
