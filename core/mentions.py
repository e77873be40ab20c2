"""The places in a text that may give a value for one slot."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date
from typing import Any

from . import phrasing
from .phrasing import FILLER, HEDGE, NEGATION, QUOTED, blank, stems, words
from .slots import Slot
from .wire import as_text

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
NAME = r"[A-Z][\w'’-]*(?: [A-Z0-9][\w'’-]*)*"
SETS = re.compile(r"\b(?:set|change|update|rename|switch)\b", re.I)
_PERIODS = ["second", "minute", "hour", "day", "week", "month", "year"]
_UNIT = re.compile(rf"\s*(?:%|(?:percent|time|{'|'.join(_PERIODS)})s?\b)", re.I)
_SCALES = {"k", "grand", "mil", "bn", "cent", "pence", "percent"}
_SHIFTS = {"minus", "negative", "least", "most"}

# What may follow a slot's name.
_VERB = re.compile(
    r"\s*(?P<sign>[=:])\s*| (?:(?:is called|is named|is now|is|called|named|(?P<to>to)) (?:(?:an?|the) )?)?", re.I
)
_CODE = re.compile(r"#?((?=[\w@.+-]*[\d@])[\w@.+-]*\w)(?![\w'’/]|[.,+@-]+\w)")
_ENTRY = re.compile(r"\S.*?(?=[,;\n]\s*\w[\w ]{0,30}[=:]|\s+\w+=|\s*$)", re.S)
_PHRASE = re.compile(r"[^\s,;!?](?:(?! and | but |\.(?:\s|$)|[,;!?\n]).)*")
_GOES_ON = re.compile(r"(?:,? (?:and|or|to) |, ?| (?=\d))#?(?:[\w-]*\d|(?!I\b)[A-Z])")


@dataclass(frozen=True)
class Mention:
    span: Span
    value: Any
    """None if it looks like a value, but is not a valid or a certain one."""


def pattern_of(slot: Slot) -> str | None:
    """Its own pattern, or that of its format. A slot called `email` or `url` has that format."""
    implied = {"email": "email", "url": "uri"}.get("".join(stems(slot.name)[-1:]), "")
    return slot.schema.get("pattern") or _FORMATS.get(slot.schema.get("format", implied))


def labelled(text: str, slot: Slot, careful: bool) -> Mention | None:
    """The text that follows the slot's own name, as in "my device is a ThinkPad" or "order A-17"."""
    found: list[Mention] = []
    for label in re.finditer(label_of(slot), text, re.I):
        verb = _VERB.match(text, label.end())
        if not verb or (verb["to"] and not SETS.search(text, 0, label.start())):
            continue
        if quote := QUOTED.match(text, verb.end()):
            found.append(Mention(quote.span(), quote[quote.lastindex or 0]))
        elif (code := _CODE.match(text, verb.end())) and (slot.identifies or not verb[0].strip()):
            certain = not _GOES_ON.match(text, code.end()) and not _UNIT.match(text, code.end())
            found.append(Mention(code.span(), code[1] if certain and not _denied(text, label.start()) else None))
        elif verb["sign"] and (entry := _ENTRY.match(text, verb.end())):
            found.append(Mention(entry.span(), None if slot.identifies and " " in entry[0] else entry[0]))
        elif verb[0].strip() and (phrase := _PHRASE.match(text, verb.end())):
            # "My address is wrong" names no address, and "Smith, John" may be one name or two.
            name = re.fullmatch(rf"{NAME}|\S*[\d@]\S*", phrase[0]) and not _GOES_ON.match(text, phrase.end())
            if (name or not careful) and not (NEGATION.search(phrase[0]) or HEDGE.search(phrase[0])):
                found.append(Mention(phrase.span(), phrase[0].strip()))
    if len(distinct(found)) > 1:
        return Mention(found[0].span, None)
    return found[0] if found else None


def label_of(slot: Slot) -> str:
    """A pattern for the slot's name as people write it: "order id", `order_id` or just "order"."""
    named = words(slot.name)
    short = named[:-1] if named[1:] and (slot.identifies or named[-1] == "name") else named
    return r"\b(?:{})\b".format("|".join("[ _]?".join(map(re.escape, each)) for each in (named, short)))


def mentions_of(text: str, slot: Slot) -> Iterator[Mention]:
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
            clause = re.split(r"[,.;!?]| and | with ", text[max(0, match.start() - 40) : match.start()])[-1]
            yield Mention(match.span(), None if _denied(text, match.start()) or NEGATION.search(clause) else value)
    elif slot.type in ("integer", "number"):
        for match in _NUMERIC.finditer(text):
            token = match[0].rstrip(".,;:!?)")
            span = (match.start(), match.start() + len(token))
            measures = _UNIT.match(text, span[1]) and (slot.identifies or text[span[1] :].lstrip()[0] == "%")
            doubtful = measures or _denied(text, span[0]) or _converts(text, span, slot)
            value = None if doubtful else _number(token.strip("\"'“”"), slot)
            yield Mention(span, value)
    elif pattern := pattern_of(slot):
        with contextlib.suppress(re.error):
            for match in re.finditer(_ALONE.format(pattern.removeprefix("^").removesuffix("$")), text):
                # A pattern that plain words match does not tell a value from the rest of the sentence.
                if match[0].strip() and not re.search(r"(?<!\S)[A-Za-z]?[a-z]+(?!\S)", match[0]):
                    valid = not _denied(text, match.start()) and _real_date(match[0], slot)
                    yield Mention(match.span(), slot.typed(match[0]) if valid else None)


def _denied(text: str, position: int) -> bool:
    before = " ".join(word for word in words(text[max(0, position - 40) : position]) if word not in FILLER)
    denials = r"(?:not|except|but|than)(?: \w+)?|don'?t|without|over|under|above|below|up|down"
    return bool(re.search(rf"\b(?:{denials})$", before))


def _converts(text: str, span: Span, slot: Slot) -> bool:
    """Whether a word beside a number gives it another value: "minus 3", "5 grand", or "2 weeks" for days."""
    before = re.search(r"(\w+)\s+$", text[max(0, span[0] - 20) : span[0]])
    after = re.match(r"\s+(\w+)", text[span[1] : span[1] + 20])
    other = _SCALES.union(_PERIODS if slot.stems.intersection(_PERIODS) else ()) - slot.stems
    return bool((before and before[1].casefold() in _SHIFTS) or (after and other.intersection(stems(after[1]))))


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


def distinct(mentions: list[Mention]) -> list[Any]:
    return list({as_text(mention.value): mention.value for mention in mentions}.values())
