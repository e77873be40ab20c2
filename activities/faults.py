"""A provider's faults: which are worth another attempt, and when."""

import json
import re
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from temporalio.exceptions import ApplicationError

from ..core.wire import cut

TOO_LONG = "ContextTooLong"
"""The type of the fault that a shorter transcript may cure."""
LONGEST_WAIT = 120
"""Seconds. A longer Retry-After would leave the user with no answer and no error."""

_TOO_LONG = re.compile(r"context[ _](length|size|window)|prompt is too long", re.IGNORECASE)
_INNER_STATUS = {
    "rate_limit|overloaded": 429,
    "authentication|api_key": 401,
    "permission": 403,
    "not_found": 404,
    "invalid|context|quota": 400,
}


def refusal(name: str, why: str) -> ApplicationError:
    """A fault that no further attempt can cure."""
    return ApplicationError(f"The model {name} cannot be used. {why}", type="ModelRefused", non_retryable=True)


def classify(name: str, error: Exception, key: str) -> ApplicationError:
    """The provider's own message is kept, without the key, which some providers quote."""
    from pydantic_ai import exceptions

    status: int = getattr(error, "status_code", 0) or getattr(error.__cause__, "status_code", 0)
    if isinstance(error, exceptions.ModelConnectionError):
        # The SDKs call a refused connection, or a bad certificate, a timeout.
        error = ConnectionError(_first_cause(error))
    said = f"HTTP {status}: {getattr(error, 'body', None) or error}" if status else str(error) or type(error).__name__
    if key:
        # A stand-in such as "x" must not eat into the words around it.
        said = re.sub(re.escape(key) if len(key) >= 8 else rf"\b{re.escape(key)}\b", "[key]", said)
    said = cut(said, 2000)
    final = exceptions.UserError | exceptions.ModelRequestRejectedError | exceptions.ModelQuotaExceededError
    if isinstance(error, final) or (300 <= status < 500 and status not in (408, 409, 425, 429)):
        overflow = isinstance(error, exceptions.ModelContextWindowExceededError)
        if overflow or status == 413 or _TOO_LONG.search(said):
            why = f"The request is too long for the model {name}. Send less, or use a larger model. {said}"
            return ApplicationError(why, type=TOO_LONG, non_retryable=True)
        return refusal(name, said)
    wait: float = getattr(error, "retry_after", None) or 0
    delay = timedelta(seconds=min(wait, LONGEST_WAIT)) if wait > 0 else None
    return ApplicationError(f"The model {name} failed. {said}", type="ModelFailed", next_retry_delay=delay)


def combined(faults: Sequence[ApplicationError]) -> ApplicationError:
    """One fault for a model and its fallbacks. It is final only if each of theirs is."""
    return ApplicationError(
        "\n".join(fault.message for fault in faults),
        type=TOO_LONG if any(fault.type == TOO_LONG for fault in faults) else faults[0].type,
        non_retryable=all(fault.non_retryable for fault in faults),
        next_retry_delay=max(filter(None, (fault.next_retry_delay for fault in faults)), default=None),
    )


async def unmask_error(response: Any) -> None:
    """An HTTP client's hook. It gives an error that came as HTTP 200 the status that it should have had."""
    if response.status_code != 200 or "json" not in response.headers.get("content-type", ""):
        return
    if b'"error"' not in (body := await response.aread()):
        return
    try:
        error = json.loads(body)["error"]
    except (ValueError, LookupError, TypeError):
        return
    if error:
        response.status_code = _inner_status(error)


def _first_cause(error: BaseException) -> str:
    """The earliest cause that is not the operating system's bare word."""
    earlier = error.__cause__
    return (_first_cause(earlier) if earlier and type(earlier).__module__ != "builtins" else "") or str(error)


def _inner_status(error: Any) -> int:
    fields: Any = error if hasattr(error, "get") else {}
    labels = " ".join(str(fields.get(key)) for key in ("code", "status", "type"))
    if number := re.search(r"\b[45]\d\d\b", labels):
        return int(number[0])
    return next((status for words, status in _INNER_STATUS.items() if re.search(words, labels)), 502)
