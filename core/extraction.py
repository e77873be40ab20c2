"""Finds typed values in what a user wrote. What could be read in two ways is reported, and not chosen."""

import re
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from . import phrasing
from .mentions import NAME, SETS, Mention, Span, distinct, label_of, labelled, mentions_of, pattern_of
from .mood import Wording
from .phrasing import COLON, FILLER, HEDGE, NEGATION, QUOTED, READ, blank, stems, words
from .slots import Slot
from .wire import Values

_MONEY = {"amount", "price", "cost", "total", "sum", "budget"}
_REMARK = re.compile(r"(?:i|it|we|he|she|they)\b\S* ", re.I)
_SUMMARIES = {"summary", "description", "issue", "problem", "detail", "query", "question", "request", "task"}


@dataclass
class Reading:
    """What one request says about a choice's slots, by each slot's key."""

    values: Values = field(default_factory=Values)
    several: dict[str, list[Any]] = field(default_factory=dict[str, list[Any]])
    """Plainly listed values, as in "records 41 and 42"."""
    unclear: set[str] = field(default_factory=set[str])
    framing: str = ""
    """The request with its free text blanked out."""
    rest: str = ""
    """The request with every value blanked out."""


def is_free(slot: Slot) -> bool:
    """Whether it takes any text."""
    return slot.type == "string" and not (slot.enum or pattern_of(slot))


def is_summary(slot: Slot) -> bool:
    """Whether the request itself, in the user's words, is a right value for it."""
    return is_free(slot) and not _SUMMARIES.isdisjoint(stems(slot.name)[-1:])


def read_request(text: str, slots: list[Slot], wording: Wording, careful: bool) -> Reading:
    """With `careful`, a value counts only where the text leaves no doubt which slot it is for."""
    reading = Reading()
    taken = _free_text(text, [slot for slot in slots if is_free(slot)], reading, careful)
    reading.framing = rest = blank(text, taken)
    typed = [slot for slot in slots if not is_free(slot) and slot.item.type not in ("object", "array")]
    numeric = [slot for slot in typed if slot.item.type in ("integer", "number") and not slot.item.enum]
    # In "Open a ticket, my battery is low", "low" belongs to the summary and is no priority.
    prose = any(is_summary(slot) and slot.key not in reading.values for slot in slots)
    # Numbers come last, so that the digits of a date or a code are not taken for one.
    for group in ([slot for slot in typed if slot not in numeric], numeric):
        found = {slot: list(mentions_of(rest[:READ], slot.item)) for slot in group}
        for slot in (slot for slot in group if prose and not slot.required and slot.type != "boolean"):
            found[slot] = [each for each in found[slot] if _naming(rest, each.span, slot)]
        for slot, mentions in _share_out(rest, found, wording, careful).items():
            _settle(rest, slot, mentions, reading)
        rest = blank(rest, (mention.span for mentions in found.values() for mention in mentions))
    if careful and rest[READ:].strip():
        reading.unclear |= {slot.key for slot in typed if slot.required or slot.key in reading.values}
    for key in reading.unclear:
        reading.values.pop(key, None)
        reading.several.pop(key, None)
    reading.rest = rest
    return reading


def read_answer(answer: str, slot: Slot) -> Any:
    """The value that the answer to a question about the slot gives, or None if it gives no single one."""
    text = answer.strip()
    if quoted := QUOTED.fullmatch(text):
        text = quoted[quoted.lastindex or 0]
    if not text:
        return None
    if slot.type == "boolean":
        return phrasing.yes_or_no(text)
    if slot.type == "array" and not text.startswith("["):
        items = [read_answer(item, slot.item) for item in re.split(_separator(slot), text)]
        return None if None in items else slot.typed(items)
    if is_free(slot):
        return slot.typed(re.sub(rf"^(?:my|our|the) {label_of(slot)} is (?:an? )?", "", text, flags=re.I))
    if slot.type in ("integer", "number"):
        text = "1" if text.casefold() == "one" else text
        # Whoever is asked for a number must have a way to give 1.234.
        exact = slot.type == "number" and re.fullmatch(r"-?\d+\.\d+", text)
    else:
        exact = pattern_of(slot) == slot.schema.get("pattern")
    if exact and (whole := slot.typed(text)) is not None:
        return whole
    mentions = list(mentions_of(text[:READ], slot))
    rest = blank(text, (mention.span for mention in mentions))
    values = distinct(mentions)
    if len(values) != 1 or phrasing.is_question(rest) or NEGATION.search(rest) or HEDGE.search(rest):
        return None
    # "3 laptops" is a fair answer to how many, and none to which record.
    if slot.identifies and set(stems(rest)) - FILLER - slot.stems - {"mean", "meant", "sorry"}:
        return None
    return values[0]


def names_in(text: str) -> list[str]:
    """Capitalised names that follow a preposition, as in "the weather in New York"."""
    return re.findall(rf"\b(?:in|for|to|at|of|about|from) (?!I\b)({NAME})", text[:READ])


def _separator(slot: Slot) -> str:
    # A comma with no space after it may be inside a number.
    return r",?\s+and\s+|,\s+|\n" if slot.item.type in ("integer", "number") else r"\s*[,\n]\s*(?:and\s+)?"


def _free_text(text: str, slots: list[Slot], reading: Reading, careful: bool) -> list[Span]:
    """Fills the slots that take any text. Returns what they took."""
    taken: list[Span] = []
    quotes = [Mention(match.span(), match[match.lastindex or 0]) for match in QUOTED.finditer(text)]
    colon = COLON.search(blank(text, (quote.span for quote in quotes), "_"))
    for slot in slots:
        last = words(text[: colon.start()])[-1:] if colon else []
        # "Ticket for the printer. Summary: it jams, again" gives all that follows to the one slot.
        if colon and len(slots) == 1 and slot.required and slot.stems.intersection(last):
            break
        named = labelled(text[:READ], slot, careful)
        inside = named and colon and named.span[0] > colon.end() and slot.required and len(slots) == 1
        if named and not inside:
            taken.append(named.span)
            _keep(slot, named.value, reading)
    spans = [quote for quote in quotes if quote.span not in taken]
    if colon and text[colon.end() :].strip() and not any(end > colon.end() for _, end in taken):
        tail = text[colon.end() :].strip()
        whole = QUOTED.fullmatch(tail)
        after = Mention((colon.start(), len(text)), whole[whole.lastindex or 0] if whole else tail)
        spans = [*(quote for quote in spans if quote.span[0] < colon.start()), after]
    left = [slot for slot in slots if slot.key not in reading.values]
    left = [slot for slot in left if slot.required] or [slot for slot in left if is_summary(slot)]
    prose = [slot for slot in left if is_summary(slot) or slot.stems & {"text", "body", "message", "note"}]
    if len(spans) == 1 and len(takers := prose or left) == 1:
        # In "Reset my password: I forgot it", what follows the colon is a reason, and no user name.
        remark = careful and not prose and spans[0] not in quotes and _REMARK.match(spans[0].value)
        sentence = remark or (takers[0].identifies and " " in spans[0].value)
        _keep(takers[0], None if sentence else spans[0].value, reading)
    elif spans:
        reading.unclear |= {slot.key for slot in left}
    return [*taken, *(span.span for span in spans if left)]


def _keep(slot: Slot, value: Any, reading: Reading) -> None:
    if (typed := slot.typed(value)) is None:
        reading.unclear.add(slot.key)
    else:
        reading.values[slot.key] = typed


def _share_out(
    text: str, found: dict[Slot, list[Mention]], wording: Wording, careful: bool
) -> dict[Slot, list[Mention]]:
    """Gives each mention to the slot that the words around it name, or else to the only one it can be for."""
    owned: dict[Slot, list[Mention]] = {slot: [] for slot in found}
    claims: dict[Span, dict[Slot, Mention]] = {}
    for slot, mentions in found.items():
        for mention in mentions:
            claims.setdefault(mention.span, {})[slot] = mention
    loose: list[Span] = []
    previous: tuple[Span, Slot] | None = None
    for span in sorted(claims):
        scores = {slot: _naming(text, span, slot) for slot in claims[span]}
        best = [slot for slot, score in scores.items() if score == max(scores.values())]
        if previous and previous[1] in scores and not any(scores.values()) and _joins(text, previous[0], span):
            best = [previous[1]]
        elif len(best) > 1 or not (scores[best[0]] or _speaks_for_itself(best[0])):
            loose.append(span)
            continue
        owned[best[0]].append(claims[span][best[0]])
        previous = span, best[0]
    empty = [slot for slot in found if slot.required and not owned[slot] and found[slot]]
    for index, span in enumerate(loose):
        takers = [slot for slot in empty if slot in claims[span]]
        if not careful and len(takers) == len(loose) > 1:
            takers = [takers[index]]
        if len(takers) == 1 and (not careful or _bare(text, span, takers[0], wording)):
            owned[takers[0]].append(claims[span][takers[0]])
        elif careful:
            for slot in takers or claims[span]:
                if slot.required or owned[slot] or _bare(text, span, slot, wording):
                    owned[slot].append(Mention(span, None))
    return owned


def _speaks_for_itself(slot: Slot) -> bool:
    return slot.item.type not in ("integer", "number") or (slot.required and bool(slot.enum))


def _around(text: str, span: Span) -> tuple[list[str], list[str]]:
    """The few words on each side, up to any punctuation or other number."""
    before = re.split(r"[,;!?\d]|(?<!no)\.", text[max(0, span[0] - 80) : span[0]])[-1]
    return stems(before)[-4:], stems(re.split(r"[,.;:!?\d]", text[span[1] : span[1] + 40])[0])[:1]


def _naming(text: str, span: Span, slot: Slot) -> int:
    """How many of the slot's own words stand right beside the span."""
    before, after = _around(text, span)
    score = 0
    for word in reversed(before):
        if word in slot.stems:
            score += 1
        elif word not in (("is", "the", "with") if slot.identifies else ("is", "the", "of", "to", "at")):
            break
    if slot.identifies:
        # In "customer number 7", the word "number" does not speak for a record.
        thing = set(stems(slot.name)[:-1])
        nearest = [word for word in before if word not in FILLER and word not in slot.stems - thing][-1:]
        return score if not thing or thing.issuperset(nearest) else 0
    money = text[span[0]] in "$€£" or set(after) & {"dollar", "euro", "pound", "usd", "eur"}
    return score + bool(slot.stems.intersection(after) - FILLER) + bool(money and slot.stems & _MONEY)


def _bare(text: str, span: Span, slot: Slot, wording: Wording) -> bool:
    """Whether a number with no label is the verb's own object: "delete 42", but not "delete 3 records"."""
    before, after = _around(text, span)
    if _speaks_for_itself(slot):
        return True
    if slot.identifies:
        return all(word in wording.verbs for word in before[-1:]) and set(after) <= FILLER
    # "Pay at 5" and "send it to 5" name no amount.
    links = ["of", "is", *["to"] * bool(SETS.search(text)), *["for"] * ("." in text[span[0] : span[1]])]
    while before and before[-1] in links:
        before.pop()
    counted = slot.stems & {"count", "quantity", "qty"} and wording.known.intersection(set(after) - FILLER)
    return bool(counted) or (wording.known.issuperset(before[-1:]) and not wording.stray(" ".join(after)))


def _joins(text: str, first: Span, second: Span) -> bool:
    return bool(re.fullmatch(r",\s+|,?\s+(?:and|&)\s+", text[first[1] : second[0]], re.I))


def _settle(text: str, slot: Slot, mentions: list[Mention], reading: Reading) -> None:
    if not mentions:
        return
    mentions = sorted(mentions, key=lambda mention: mention.span)
    values = distinct(mentions)
    gaps = [set(stems(text[a.span[1] : b.span[0]])) for a, b in pairwise(mentions)]
    listed = all(gap <= {"and", "a", "an", "the"} | slot.stems for gap in gaps)
    if None in values or (values[1:] and not listed):
        reading.unclear.add(slot.key)
    elif slot.type == "array":
        _keep(slot, values, reading)
    elif len(values) == 1:
        reading.values[slot.key] = values[0]
    elif "and" in gaps[-1] and (slot.identifies or _speaks_for_itself(slot)):
        reading.several[slot.key] = values
    else:
        reading.unclear.add(slot.key)
