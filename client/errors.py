"""What a client's call can raise, beside Temporal's own errors."""

from ..core.errors import RetinueError


class NotFound(RetinueError):
    """There is no such session or request."""


class Refused(RetinueError):
    """The session did not take the message."""


class NoWorker(RetinueError):
    """No worker is serving the session. What was sent is kept, and is handled when one starts."""
