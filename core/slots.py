"""A JSON Schema's parameters as a flat list of single values to find or ask for."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from .errors import ToolError
from .phrasing import stems, words
from .schemas import conform
from .wire import Values, as_text

_DEPTH = 4
"""How many references are followed, one inside another."""
_IDENTIFYING = {"id", "number", "no", "nr", "code", "key"}
_FORMS = {"email": "an email address", "date": "a date, as YYYY-MM-DD", "uri": "a URL", "uuid": "a UUID"}
_TYPES = {"integer": "a whole number", "number": "a number", "boolean": "yes or no", "object": "JSON"}


@dataclass(frozen=True, eq=False)
class Slot:
    """One value. The required members of a nested object are slots of their own."""

    path: tuple[str, ...]
    schema: Values
    """With references followed, and with no alternative of null."""
    required: bool = True

    @property
    def key(self) -> str:
        return ".".join(self.path)

    @property
    def name(self) -> str:
        return self.path[-1]

    @property
    def label(self) -> str:
        return " ".join(words(self.key))

    @property
    def type(self) -> str:
        return self.schema.get("type", "string")

    @property
    def enum(self) -> list[Any]:
        return self.schema.get("enum", [])

    @property
    def item(self) -> "Slot":
        """One member of an array, and otherwise the slot itself."""
        return Slot(self.path, self.schema.get("items", {})) if self.type == "array" else self

    @cached_property
    def stems(self) -> set[str]:
        """The words by which a message may name it."""
        named = set(stems(self.name)) - {"a", "is", "of", "the"}
        return named | _IDENTIFYING if self.identifies else named

    @cached_property
    def identifies(self) -> bool:
        """It says which thing is meant, as `record_id` does, and is not a quantity."""
        return not _IDENTIFYING.isdisjoint(stems(self.name)[-1:])

    @property
    def hint(self) -> str:
        """What a valid value looks like. Empty for any text."""
        if self.type == "array":
            return f"a list with commas between, each {self.item.hint or 'a text'}"
        if self.enum:
            return "one of: " + ", ".join(map(as_text, self.enum[:30])) + ("…" if self.enum[30:] else "")
        if "pattern" in self.schema:
            return f"text that matches {self.schema['pattern']}"
        ends = {"minimum": "at least", "maximum": "at most", "exclusiveMinimum": "above"}
        bounds = [f"{say} {self.schema[key]:.15g}" for key, say in ends.items() if key in self.schema]
        form = _FORMS.get(self.schema.get("format", "")) or _TYPES.get(self.type)
        return ", ".join(filter(None, [form, *bounds]))

    def typed(self, value: Any) -> Any:
        """The value as the slot's type, or None if it does not fit."""
        try:
            return conform({"value": value}, {"properties": {"value": self.schema}}).get("value")
        except ToolError:
            return None


def slots_of(parameters: Values) -> list[Slot]:
    return list(_members(_plain(parameters, parameters, ("#",)), ()))


def nested(values: Mapping[str, Any], slots: list[Slot]) -> Values:
    """A call's arguments, from values by each slot's key."""
    arguments: Values = {}
    for slot in (slot for slot in slots if slot.key in values):
        holder = arguments
        for name in slot.path[:-1]:
            holder = holder.setdefault(name, {})
        holder[slot.name] = values[slot.key]
    return arguments


def _members(schema: Values, path: tuple[str, ...]) -> Iterator[Slot]:
    for name, member in schema.get("properties", {}).items():
        required = name in schema.get("required", ())
        if required and member.get("required") and member.get("properties"):
            yield from _members(member, (*path, name))
        else:
            yield Slot((*path, name), member, required)


def _plain(given: Any, root: Values, seen: tuple[str, ...]) -> Values:
    """The schema with one type and no reference. The tool still checks arguments against the original."""
    if not isinstance(given, dict):
        return {}
    schema: Values = dict(given)  # pyright: ignore[reportUnknownArgumentType]
    if (reference := schema.pop("$ref", "#")) not in seen and len(seen) <= _DEPTH:
        seen = (*seen, reference)
        target: Any = root
        for part in reference.split("/")[1:]:
            target = target.get(part) if isinstance(target, dict) else None  # pyright: ignore[reportUnknownMemberType, reportUnknownVariableType]
        schema = _plain(target, root, seen) | schema
    for part in schema.pop("allOf", []):
        schema = _plain(part, root, seen) | schema
    options = [_plain(each, root, seen) for each in schema.pop("anyOf", []) + schema.pop("oneOf", [])]
    if options := [each for each in options if each.get("type") != "null"]:
        listed = {"enum": [value for each in options for value in each.get("enum", [])]}
        schema = (listed if all("enum" in each for each in options) else options[0]) | schema
    if "const" in schema:
        schema["enum"] = [schema.pop("const")]
    if isinstance(schema.get("type"), list):
        schema["type"] = next((kind for kind in schema["type"] if kind != "null"), "string")
    if "items" in given:
        schema["items"] = _plain(given["items"], root, seen)
    if "properties" in given:
        members: Values = schema["properties"]
        schema["properties"] = {name: _plain(each, root, seen) for name, each in members.items()}
    return schema
