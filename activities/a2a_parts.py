"""A2A's parts, as links and the server both read and write them."""

from collections.abc import Sequence
from typing import Any

from a2a.helpers import get_data_parts, get_text_parts, new_data_part
from a2a.types import Part

from ..core.expressions import map_items
from ..core.wire import as_text

EXACT = 2**53
"""A2A holds every number as a double, which would round a larger integer."""


def data_part(value: Any) -> Part:
    """An integer that would be rounded goes as its digits, as protobuf's own JSON sends one."""
    return new_data_part(_exact(value), "application/json")


def data_in(parts: Sequence[Part]) -> list[Any]:
    """The value of each data part, with 42 as 42 and not as 42.0."""
    return _whole(get_data_parts(parts))


def parts_text(parts: Sequence[Part]) -> str:
    """The text parts, then the data parts as JSON. A file is named, and never fetched."""
    files = [f"[A file was left out: {each.filename or 'unnamed'}]" for each in parts if is_file(each)]
    return "\n\n".join([*get_text_parts(parts), *map(as_text, data_in(parts)), *files])


def is_file(part: Part) -> bool:
    return part.WhichOneof("content") in ("raw", "url")


def _exact(value: Any) -> Any:
    return str(value) if isinstance(value, int) and abs(value) > EXACT else map_items(value, _exact)


def _whole(value: Any) -> Any:
    whole = isinstance(value, float) and value.is_integer() and abs(value) <= EXACT
    return int(value) if whole else map_items(value, _whole)
