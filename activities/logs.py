"""Log formats that say which session, workflow and parent each line belongs to, whoever logged it."""

import json
import logging
from datetime import UTC, datetime

from temporalio import activity, workflow

from ..core.display import one_line, visible
from ..core.protocol import AGENT, REQUEST
from ..core.wire import Values
from .observations import Observation, current_place


class TextFormatter(logging.Formatter):
    """For a terminal. Like `JsonFormatter`, it must run in the thread that logs, and not behind a queue."""

    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(message)s", "%T")

    def formatMessage(self, record: logging.LogRecord) -> str:
        first, newline, rest = super().formatMessage(record).partition("\n")
        ids = _ids(record)
        shown = [f"{name}={ids[name]}" for name in ("session", "turn", "workflow_id", "parent_id") if name in ids]
        return (f"{first}  [{one_line(' '.join(shown))}]" if shown else first) + newline + rest

    def format(self, record: logging.LogRecord) -> str:
        return visible(super().format(record))


class JsonFormatter(logging.Formatter):
    """One JSON object on each line."""

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line: Values = {"time": time, "level": record.levelname, "logger": record.name, "message": record.getMessage()}
        line |= _ids(record)
        if seen := _observation(record):
            facts = {"event": seen.event, "agent": seen.agent, "name": seen.name, "kind": seen.kind}
            line |= _given(facts | {"tokens": seen.usage.tokens, "cost": seen.usage.cost})
            line |= {"status": seen.status, "seconds": round(seen.seconds, 3)}
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


def _observation(record: logging.LogRecord) -> Observation | None:
    seen = getattr(record, "observation", None)
    return seen if isinstance(seen, Observation) else None


def _ids(record: logging.LogRecord) -> Values:
    seen = _observation(record)
    place = seen.place if seen else current_place.get()
    workflow_id = place.workflow_id if place else _running_for()
    # Each of Retinue's workflows has its parent's ID before the last slash of its own.
    ids: Values = {
        "session": place.scope.session if place else workflow_id.partition("/")[0],
        "workflow_id": workflow_id,
        "parent_id": workflow_id.rpartition("/")[0],
    }
    if place:
        ids |= {"turn": place.scope.turn, "trace_id": place.trace_id, "span_id": place.span_id}
        ids["call"] = "" if seen and seen.event == "model" else place.part
    return _given(ids)


def _running_for() -> str:
    """The ID of the agent or request whose workflow or activity is running, if any."""
    info = activity.info() if activity.in_activity() else workflow.info() if workflow.in_workflow() else None
    return (info.workflow_id or "") if info and info.workflow_type in (AGENT, REQUEST) else ""


def _given(values: Values) -> Values:
    return {name: value for name, value in values.items() if value}
