"""A request as people and their programs see it."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from pydantic import Field

from .display import short_chain
from .requests import Kind, Opened
from .wire import Values, Wire


class OpenRequest(Wire):
    id: str
    kind: Kind
    agent: str
    chain: list[str]
    tool: str | None
    arguments: Values | None
    question: str | None
    why: str
    session: str
    user: str
    variables: Values
    by: list[str]
    """The people and roles who may approve."""
    quorum: int
    approved_by: list[str]
    expires: datetime
    opened: Opened = Field(exclude=True, repr=False)
    """What a decision signs. Every field above that describes the call is read from it."""


def shown(opened: Opened, approved_by: Sequence[str] = ()) -> OpenRequest:
    request, subject = opened.request, opened.request.subject
    asks = request.kind == "question"
    return OpenRequest(
        id=opened.id,
        kind=request.kind,
        agent=subject.agent,
        chain=short_chain(subject.chain),
        tool=None if asks else subject.tool,
        arguments=None if asks else subject.arguments,
        question=request.question if asks else None,
        why=request.why,
        session=subject.session,
        user=subject.user.name,
        variables={} if asks else subject.variables,
        by=request.by,
        quorum=request.quorum,
        approved_by=list(approved_by),
        expires=opened.time + timedelta(seconds=request.expires),
        opened=opened,
    )
