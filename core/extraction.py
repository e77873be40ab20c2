"""Finds typed values in what a user wrote. What could be read in two ways is reported, and not chosen."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import date
from itertools import pairwise
from typing import Any

from . import phrasing
from .phrasing import COLON, FILLER, HEDGE, NEGATION, QUOTED, Wording, blank, stems, words
from .slots import Slot
from .wire import Values, as_text

READ = 4000
"""How many characters are searched for typed values."""

Span = tuple[int, int]

_SMALL = ["two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"]
_LARGE = r"\w+teen|(?:twen|thir|for|fif|six|seven|eigh|nine)ty\S*|hundred|thousand|[mb]illion|dozen|half"
_NUMERIC = re.compile(rf"(?<![^\s(=])(?:[^\s(=\d]*\d\S*|(?:{'|'.join(_SMALL)}|{_LARGE})\b)", re.I)
_FORMATS = {
    "email": r"[\w.+'-]+@[\w-]+(?:\.[\w-]+)+",
    "uri": r"https?://\S*[^\s.,;!?)\"']",
    "uuid": r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "date": r"\d{4}-\d\d-\d\d",
}
_ALONE = r"(?<![\w@/-])(?<!\w[.,])(?:{})(?![\w@/-]|[.,'’]\w)"
_NAME = r"[A-Z][\w'’-]*(?: [A-Z0-9][\w'’-]*)*"
_MONEY = {"amount", "price", "cost", "total", "sum", "budget"}
_SUMMARIES = {"summary", "description", "issue", "problem", "detail", "query", "question", "request", "task"}


@dataclass(frozen=True)
class Mention:
    span: Span
    value: Any
    """None if it looks like a value, but is not a valid or a certain one."""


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
    return slot.type == "string" and not (slot.enum or _pattern(slot))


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
    # Numbers come last, so that the digits of a date or a code are not taken for one.
    for group in ([slot for slot in typed if slot not in numeric], numeric):
        found = {slot: list(_mentions(rest[:READ], slot.item)) for slot in group}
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
    if is_free(slot) and slot.schema.get("format") not in _FORMATS:
        named = None if is_summary(slot) else _labelled(text, slot, careful=False)
        return slot.typed(named.value if named and not NEGATION.search(text) else text)
    if slot.schema.get("format") not in _FORMATS and (whole := slot.typed(text)) is not None:
        return whole
    mentions = list(_mentions(text[:READ], slot))
    rest = blank(text, (mention.span for mention in mentions))
    values = _distinct(mentions)
    if len(values) != 1 or phrasing.is_question(rest) or NEGATION.search(rest) or HEDGE.search(rest):
        return None
    # "3 laptops" is a fair answer to how many, and none to which record.
    if slot.identifies and set(stems(rest)) - FILLER - slot.stems - {"mean", "meant", "sorry"}:
        return None
    return values[0]


def names_in(text: str) -> list[str]:
    """Capitalised names that follow a preposition, as in "the weather in New York"."""
    return re.findall(rf"\b(?:in|for|to|at|of|about|from) (?!I\b)({_NAME})", text[:READ])


def _separator(slot: Slot) -> str:
    # A comma with no space after it may be inside a number.
    return r",?\s+and\s+|,\s+|\n" if slot.item.type in ("integer", "number") else r"\s*[,\n]\s*(?:and\s+)?"


def _pattern(slot: Slot) -> str | None:
    last = {"url": "uri"}.get(word := "".join(stems(slot.name)[-1:]), word)
    return slot.schema.get("pattern") or _FORMATS.get(slot.schema.get("format") or last.replace("date", ""))


def _free_text(text: str, slots: list[Slot], reading: Reading, careful: bool) -> list[Span]:
    """Fills the slots that take any text. Returns what they took."""
    taken: list[Span] = []
    quotes = [Mention(match.span(), match[match.lastindex or 0]) for match in QUOTED.finditer(text)]
    colon = COLON.search(blank(text, (quote.span for quote in quotes), "_"))
    for slot in slots:
        last = words(text[: colon.start()])[-1:] if colon else []
        # "Ticket for the printer. Summary: it jams, again" gives all that follows to the one slot.
        if colon and len(slots) == 1 and slot.stems.intersection(last):
            break
        named = _labelled(text[:READ], slot, careful)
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
        _keep(takers[0], spans[0].value, reading)
    elif spans:
        reading.unclear |= {slot.key for slot in left}
    return [*taken, *(span.span for span in spans if left)]


def _keep(slot: Slot, value: Any, reading: Reading) -> None:
    if (typed := slot.typed(value)) is None:
        reading.unclear.add(slot.key)
    else:
        reading.values[slot.key] = typed


def _labelled(text: str, slot: Slot, careful: bool) -> Mention | None:
    """The text that follows the slot's own name, as in "my device is a ThinkPad" or "order A-17"."""
    named = words(slot.name)
    short = named[:-1] if named[1:] and (slot.identifies or named[-1] == "name") else named
    label = rf"\b(?i:{'[ _]?'.join(map(re.escape, named))}|{'[ _]?'.join(map(re.escape, short))})\b"
    phrase = r"(?P<plain>[^\s,;!?](?:(?! and | but |\.(?:\s|$)|[,;!?\n]).)*)"
    code = r"#?(?P<code>[\w@.+-]*[\d@][\w@.+-]*(?<!\.))(?![\w'’]|,\d|,? (?:and |or |to )?#?[\w-]*\d)"
    verb = r"\s*(?P<sign>[=:])\s*| (?i:is called|is named|is now|is|called|named|to) (?:(?i:an?|the) )?"
    found: list[Mention] = []
    for match in re.finditer(
        rf"{label}(?:(?:{verb}| )(?P<quote>{QUOTED.pattern})|(?:{verb.replace('sign', 'sign2')}){phrase}| {code})",
        text,
    ):
        if match["quote"]:
            found.append(Mention(match.span("quote"), match["quote"][1:-1]))
        elif match["code"]:
            found.append(Mention(match.span("code"), match["code"]))
        elif not NEGATION.search(value := match["plain"].strip()) and not HEDGE.search(value):
            # "My address is wrong" names no address.
            if match["sign2"] or not careful or re.fullmatch(rf"{_NAME}|\S*[\d@]\S*", value):
                found.append(Mention(match.span("plain"), value))
    if len(_distinct(found)) > 1:
        return Mention(found[0].span, None)
    return found[0] if found else None


def _mentions(text: str, slot: Slot) -> Iterator[Mention]:
    """Every place where the text may give a value of the slot's kind."""
    if slot.enum:
        for value in sorted(slot.enum, key=lambda value: -len(as_text(value))):
            spelt = r"[\s_-]?".join(map(re.escape, re.split(r"[\s_-]", as_text(value))))
            # The country US is not the word "us".
            exact = as_text(value).isupper() and as_text(value).casefold() in FILLER | {"no"}
            for match in re.finditer(_ALONE.format(f"{spelt}(?:e?s)?"), text, 0 if exact else re.I):
                if match[0]:
                    yield Mention(match.span(), None if _denied(text, match.start()) else value)
                    text = blank(text, [match.span()])
    elif slot.type == "boolean":
        name = r"[\s_-]".join(word for word in words(slot.name) if word != "is")
        for match in re.finditer(rf"\b(not? |without |non-)?{name}\b(?:\s*(?:[=:]|is)\s*(\w+))?", text, re.I):
            value = phrasing.yes_or_no(match[2]) if match[2] else not match[1]
            yield Mention(match.span(), None if _denied(text, match.start()) else value)
    elif slot.type in ("integer", "number"):
        for match in _NUMERIC.finditer(text):
            token = match[0].rstrip(".,;:!?)")
            span = (match.start(), match.start() + len(token))
            yield Mention(span, None if _denied(text, span[0]) else _number(token, slot))
    elif pattern := _pattern(slot):
        with contextlib.suppress(re.error):
            for match in re.finditer(_ALONE.format(pattern.removeprefix("^").removesuffix("$")), text):
                # A pattern that plain words match does not tell a value from the rest of the sentence.
                if match[0].strip() and not re.search(r"(?<!\S)[A-Za-z]?[a-z]+(?!\S)", match[0]):
                    valid = not _denied(text, match.start()) and _real_date(match[0], slot)
                    yield Mention(match.span(), slot.typed(match[0]) if valid else None)


def _denied(text: str, position: int) -> bool:
    before = " ".join(word for word in words(text[max(0, position - 40) : position]) if word not in FILLER)
    return bool(re.search(r"\b(?:not|no|except|than|without|over|under|above|below)$", before))


def _real_date(text: str, slot: Slot) -> bool:
    try:
        return slot.schema.get("format") != "date" or bool(date.fromisoformat(text))
    except ValueError:
        return False


def _number(token: str, slot: Slot) -> Any:
    if token.casefold() in _SMALL:
        return None if slot.identifies else slot.typed(_SMALL.index(token.casefold()) + 2)
    digits = re.sub(r"^#" if slot.identifies else r"^[#$€£]", "", token)
    # 1.234 is more than a thousand in much of the world, and a leading zero may be part of a code.
    fraction = r"(?:\.(?!\d{3}$)\d+)?" if slot.type == "number" else ""
    sign = "" if slot.identifies else "-?"
    return slot.typed(digits) if re.fullmatch(rf"{sign}(?:0|[1-9][0-9]{{0,17}}){fraction}", digits) else None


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
        if (
            previous
            and previous[1] in scores
            and not any(scores.values())
            and _joins(text, previous[0], span)
        ):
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
        return score if not thing or thing.intersection(before) or not set(before[-2:-1]) - FILLER else 0
    money = text[span[0]] in "$€£" or set(after) & {"dollar", "euro", "pound", "usd", "eur"}
    return score + bool(slot.stems.intersection(after) - FILLER) + bool(money and slot.stems & _MONEY)


def _bare(text: str, span: Span, slot: Slot, wording: Wording) -> bool:
    """Whether a number with no label is the verb's own object: "delete 42", but not "delete 3 records"."""
    before, after = _around(text, span)
    if _speaks_for_itself(slot):
        return True
    if slot.identifies:
        return all(word in wording.verbs for word in before[-1:]) and set(after) <= FILLER
    while before and before[-1] in ("to", "of", "for", "at", "is"):
        before.pop()
    counted = slot.stems & {"count", "quantity", "qty"} and wording.known.intersection(set(after) - FILLER)
    return bool(counted) or (wording.known.issuperset(before[-1:]) and not wording.stray(" ".join(after)))


def _joins(text: str, first: Span, second: Span) -> bool:
    return bool(re.fullmatch(r",\s+|,?\s+(?:and|&)\s+", text[first[1] : second[0]], re.I))


def _distinct(mentions: list[Mention]) -> list[Any]:
    return list({as_text(mention.value): mention.value for mention in mentions}.values())


def _settle(text: str, slot: Slot, mentions: list[Mention], reading: Reading) -> None:
    if not mentions:
        return
    mentions = sorted(mentions, key=lambda mention: mention.span)
    values = _distinct(mentions)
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
