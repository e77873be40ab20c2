"""Keeps the values of private variables out of an audit."""

from collections.abc import Iterable
from typing import Any, cast

from ..core.events import Event
from ..core.privacy import Mask
from ..core.wire import Values, Wire

_VARIABLES = {"variables", "inputs"}
_CONTENT = {
    *("text", "task", "history", "arguments", "data", "outputs", "citations", "summary", "source", "location"),
    *("reason", "why", "note", "question", "last_failure", "as_signed", "proof", "signed"),
}
"""The fields that may hold a value. Names, IDs and keys are left alone, since they tie events together."""


class Secrets:
    """Gathers what is private in a tree. A value that is private in one agent is masked in all of them."""

    def __init__(self) -> None:
        self._names: dict[str, set[str]] = {}
        self._held: dict[str, list[Values]] = {}
        self._mask: Mask | None = None

    def name(self, workflow_id: str, private: Iterable[str]) -> None:
        self._names.setdefault(workflow_id, set()).update(private)
        self._mask = None

    def hold(self, workflow_id: str, *variables: Values) -> None:
        for each in filter(None, variables):
            self._held.setdefault(workflow_id, []).append(each)
            self._mask = None

    def hide(self, event: Event) -> Event:
        if self._mask is None:
            values = [
                value
                for workflow_id, held in self._held.items()
                for variables in held
                for name, value in variables.items()
                if name in self._private(workflow_id, variables)
            ]
            self._mask = Mask(["values"], [{"values": values}])
        changes = _masked_fields(event, self._mask) if self._mask else {}
        for field in _VARIABLES:
            if variables := event.__dict__.get(field):
                by_name = Mask(self._private(event.workflow_id, variables), [])
                changes[field] = self._mask.value(by_name.variables(variables))
        return event.replace(**changes) if changes else event

    def _private(self, workflow_id: str, variables: Values) -> set[str]:
        """Until a worker has said which of a session's variables are private, all of them are."""
        return self._names.get(workflow_id, set(variables) if workflow_id in self._held else set())


def _masked_fields(model: Wire, mask: Mask) -> Values:
    fields = model.__dict__
    masked = {name: _masked(fields[name], mask) for name in _CONTENT.intersection(fields) if fields[name]}
    return {name: value for name, value in masked.items() if value != fields[name]}


def _masked(value: Any, mask: Mask) -> Any:
    if isinstance(value, Wire):
        return value.replace(**changes) if (changes := _masked_fields(value, mask)) else value
    return [_masked(each, mask) for each in cast(list[Any], value)] if isinstance(value, list) else mask.value(value)
