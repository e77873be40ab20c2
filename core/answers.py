"""What the local planner says: its questions, and the one answer that it makes from a turn's results."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic_core import from_json

from .extraction import read_request
from .mood import Wording
from .phrasing import FILLER, NEGATION, stems, words
from .schemas import Value
from .slots import Slot
from .spec import Offer, Spec
from .transcript import Call, Result
from .wire import Values, as_text

_LISTED = 10
_AGAIN = 'I could not use that answer. (To leave it, say "cancel".) '
_ENDINGS = {
    "error": "failed",
    "denied": "was denied",
    "rejected": "was rejected",
    "expired": "was not decided in time",
    "withdrawn": "was withdrawn",
    "cancelled": "was cancelled",
    "blocked": "was blocked",
    "unknown": "may or may not have taken effect",
    "over_budget": "ran out of budget",
    "cut": "was cut short",
}


def quoted(text: str) -> str:
    return f'"{_short(text.strip())}"'


def cannot_help(spec: Spec, part: str) -> str:
    """`part` is the part of the message that nothing fits, or empty for all of it."""
    offers = [each for each in spec.choices if each.name != spec.fallback]
    lines = [f"- {_title(each)}" for each in offers[:_LISTED]]
    lines += [f"- and {len(offers) - _LISTED} more"] if offers[_LISTED:] else []
    able = "I can help with these:" if offers else "I have nothing that works without a language model."
    return "\n".join([f"I cannot help with {quoted(part) if part else 'that'}. {able}", *lines])


def not_ordered(offer: Offer, question: bool) -> str:
    if question:
        return f"I cannot answer that, and have changed nothing. The nearest thing I can do: {_title(offer)}."
    return f"Understood. I will not do this: {_title(offer)}."


def which(offers: Sequence[Offer], again: bool) -> str:
    options = [f"{number}. {each.name}: {_title(each)}" for number, each in enumerate(offers, 1)]
    return "\n".join([f"{_AGAIN * again}Which did you mean?", *options])


def picked(answer: str, offers: Sequence[Offer]) -> str | None:
    """The one of two choices that an answer to `which` names, by its place or by words that only it has."""
    said = set(stems(answer)) - FILLER - {"option", "number"}
    places = [{"1", "first", "former"}, {"2", "second", "latter", "two"}]
    exact = [each.name for each in offers if words(each.name) == words(answer)]
    placed = [each.name for each, place in zip(offers, places, strict=True) if said and said <= place]
    own = [set(stems(f"{each.name} {each.description}")) for each in offers]
    worded = [each.name for each, mine in zip(offers, own, strict=True) if said & (mine - (own[0] & own[1]))]
    found = exact or placed or ([] if NEGATION.search(answer) else worded)
    return found[0] if len(found) == 1 else None


def confirmation(offer: Offer, values: Values, again: bool) -> str:
    given = ", ".join(f"{' '.join(words(key))}: {_short(as_text(value))}" for key, value in values.items())
    return f"{_AGAIN * again}Shall I do this now? {_title(offer)}{given and f' ({given})'}. Answer yes or no."


def question(offer: Offer, slot: Slot, again: bool) -> str:
    ask = f"Which {slot.label}?" if slot.identifies or slot.enum else f"What is the {slot.label}?"
    about = "; ".join(filter(None, [_short(slot.schema.get("description", "")).rstrip("."), slot.hint]))
    return f"{_AGAIN * again}{_title(offer)}. {ask}{about and f' ({about})'}"


def outcome(offer: Offer | None, call: Call, result: Result) -> str:
    """One call's part of the answer."""
    given = ", ".join(_short(as_text(value)) for value in call.arguments.values())
    what = f"{call.name} ({given})" if given and offer and offer.kind != "agent" else call.name
    if result.status == "error" and result.text.startswith(f"{call.name} stopped."):
        return result.text
    if result.status != "ok":
        return f"{what} {_ENDINGS[result.status]}. {result.text}".strip()
    if offer and offer.kind == "knowledge" and result.citations:
        return result.citations[0].text
    return result.text or (f"{what} is done." if result.data is None else as_text(result.data))


def outputs(wanted: Mapping[str, Value], variables: Values, results: Sequence[Result]) -> Values:
    """The outputs that the turn's results, or else the variables, give. None, unless every call went well."""
    if not results or any(each.status != "ok" for each in results):
        return {}
    found: Values = {}
    for name, value in wanted.items():
        slot = Slot((name,), value.json_schema())
        alone = len(results) == 1 and sum(each.needed for each in wanted.values()) == value.needed == 1
        typed = [slot.typed(_members(each).get(name)) for each in results]
        distinct = list({as_text(each): each for each in typed if each is not None}.values())
        candidates = [*(distinct if len(distinct) == 1 else []), variables.get(name)]
        if len(results) == 1:
            named = read_request(results[0].text, [slot], Wording(frozenset(), frozenset()), careful=True)
            candidates += [results[0].text if alone else None, named.values.get(name)]
        if valid := [each for each in map(slot.typed, candidates) if each is not None]:
            found[name] = valid[0]
    return found


def _members(result: Result) -> Values:
    data: Any = result.data
    if data is None:
        with contextlib.suppress(ValueError):
            data = from_json(result.text, allow_inf_nan=False)
    members: Values = data if type(data) is dict else {}  # pyright: ignore[reportUnknownVariableType]
    return members


def _title(offer: Offer) -> str:
    return _short(offer.description.strip().partition("\n")[0].partition(". ")[0].rstrip(".") or offer.name)


def _short(text: str) -> str:
    return text if len(text) <= 160 else text[:159] + "…"
