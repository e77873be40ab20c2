"""How a message is put: its words, its questions, and where each request in it begins.

The word lists are English. Wording that they do not cover leads to a question, and never to a write.
"""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice


def _set(text: str) -> frozenset[str]:
    return frozenset(text.split())


def words(text: str) -> list[str]:
    """Lower-case words. Names such as `record_id` and `recordId` come apart."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text.replace("’", "'"))
    return re.findall(r"[^\W_]+(?:'[^\W_]+)?", spaced.casefold())


@lru_cache(maxsize=20_000)
def stem(word: str) -> str:
    """The word without a plural's or a possessive's ending."""
    return re.sub(r"'s$|(?<=\w\w[^sui])s$|(?<=^id)s$", "", word)


def stems(text: str) -> list[str]:
    return [stem(word) for word in words(text)]


READ = 4000
"""How many characters of a request are searched. The rest can only be free text."""

FILLER = _set(
    "a an the this that these those my our your his her their its it it's i i'm i'd me we us you he she they "
    "them is are am be of for to in on at by with from as about and also then too now please kindly thank "
    "thanks hi hello hey ok okay well just can could would will like want need let let's go ahead right away "
    "immediately asap there here so um oh sure yes that's some one"
)

_NOT = r"(?:not|no|never|neither|nor|without|cannot|\w+n['’]t|dont|ikke|ikkje|inte|nicht|niet|pas|non|não)"
NEGATION = re.compile(rf"\b{_NOT}\b", re.I)
HEDGE = re.compile(
    r"\b(?:if|unless|whether|when|whenever|once|until|after|before|except|but|instead|rather|or|maybe|perhaps"
    r"|might|later|tomorrow|tonight|next|only|provided|assuming|suppose|pretend|imagine|said|says|wait|hold"
    r"|(?:mon|tues|wednes|thurs|fri|satur|sun)day|all|every|everything"
    r"|in \w+ (?:minute|hour|day|week|month|year)s?)\b",
    re.I,
)
_TAKEN_BACK = r"(?:never ?mind|forget (?:it|that|about it)|(?:cancel|scratch|ignore) that|just kidding)"
FORBIDS = re.compile(
    rf"\b{_TAKEN_BACK}\b|(?:^|[,.;!?]\s*)(?:(?:actually|wait|oh|no|please)\W+)*(?:no|stop|don['’]?t|do not)\W*$",
    re.I,
)
_LEAD_IN = r"\W*(?:(?:oh|no|actually|sorry|please)\W+)*"
_CANCELS = re.compile(rf"{_LEAD_IN}(?:{_TAKEN_BACK}|cancel|stop|quit)\W*", re.I)
_PASSES = re.compile(
    rf"{_LEAD_IN}(?:skip|none|neither|no thanks|i (?:don['’]?t|do not) know|no idea|not sure)\W*", re.I
)
_YES = _set("yes y yeah yep sure ok okay true correct confirm ja")
_NO = _set("no n nope false don't nei")

# What may stand before the verb of a request.
_POLITE = re.compile(
    r"(?:(?:please|pls|kindly|hi|hello|hey|ok|okay|yes|thanks|and|also|then|now|first|next|finally|just|so"
    r"|permanently|quickly|let's|help me(?: to)?|go ahead and|(?:can|could|would|will) you|after that|afterwards"
    r"|(?:i|we)(?:'d| would)? (?:want|need|like|have)(?: you)? to)(?: |$))*"
)
WANTS = re.compile(r"(?:i|we)(?:'d| would)? (?:want|need|like) ")
ASKS = _set(
    "what what's who who's whom whose when where where's why how how's which is are was were am did does has "
    "have had can could should shall would will may isn't wasn't didn't hasn't"
)
READING = _set(
    "get show list find look lookup search check read view see tell fetch display give query count calculate "
    "compute describe explain quote translate convert summarise summarize"
)
SAME_ACTION = [
    _set("delete remove erase wipe purge drop destroy"),
    _set("open create add file raise make log submit start register"),
    _set("update change set edit modify"),
    _set("send email mail post"),
    _set("book reserve schedule"),
    _set("order buy purchase"),
    _set("remember note save store keep"),
    _set("pay transfer"),
    READING,
]
VERBS = frozenset[str]().union(*SAME_ACTION, ["cancel", "close", "reset", "refund", "play", "turn"])
_POINTS = _set("it its it's them they their these those one ones there")
VAGUE = (
    FILLER
    | ASKS
    | READING
    | _set(
        "do help assist any more provide guide suggest recommend advice know "
        "suggestions recommendations ideas tips options"
    )
)

OTHER = re.compile(r"\b(?:another|other|different|new|previous|next)\b", re.I)
QUOTED = re.compile(r"\"([^\"]+)\"|“([^“”]+)”|«([^«»]+)»|`([^`]+)`|(?<!\w)['‘]((?:[^'‘’]|\b['’]\b)+)['’](?!\w)")
COLON = re.compile(r":(?:\s+|(?<=[^\W\d]:)(?=[^\W\d]))")
_JOIN = r"(?:and then|and also|after that|afterwards|then|also|and|plus)\b"
_BREAK = re.compile(
    rf"(?:(?P<stop>(?<=[.?!;])\s+|(?<=\S)[ \t]*\n\s*)|,\s+|(?<=\S)\s+(?={_JOIN}))(?P<join>(?:{_JOIN},?\s+)*)",
    re.I,
)
_CONDITION = re.compile(r"\b(?:if|unless|whether|provided|suppose|said|says)\b|^\W*(?:when|once)\b[^?]*,", re.I)


def blank(text: str, spans: Iterable[tuple[int, int]], filler: str = " ") -> str:
    """The text with the spans painted over, so that every position stays as it was."""
    letters = list(text)
    for start, end in spans:
        letters[start:end] = filler * (end - start)
    return "".join(letters)


def is_question(text: str) -> bool:
    """Whether it asks to be told something. "Can you delete it?" does not."""
    spoken = " ".join(words(text))
    rest = after_politeness(spoken)
    first = rest.partition(" ")[0]
    if first in ASKS or re.match(r"do (?:i|you|we|they)\b", rest):
        return True
    return text.rstrip().endswith("?") and not re.search(r"\b(?:(?:can|could|would|will) you|please)\b", spoken)


def is_request(text: str, verbs: Collection[str] = ()) -> bool:
    """Whether it starts as a question, an order or a ban does. `verbs` adds to the common ones."""
    for part in frame(text).split(", ")[:3]:
        rest = after_politeness(" ".join(words(part)))
        first = rest.partition(" ")[0]
        if first in ASKS | VERBS | {"do", "don't", "never"} or first in verbs or WANTS.match(rest):
            return True
    return False


def leans(text: str) -> bool:
    """Whether it needs the rest of the message to mean anything, as "Can you help me with that?" does."""
    said = words(frame(text))
    return bool(_POINTS.intersection(said) or set(said[-1:]) & {"this", "that", "some"} or set(said) <= VAGUE)


def qualifies(text: str) -> bool:
    """Whether it may limit or take back the request beside it, as "Only if she agrees" does."""
    return bool(HEDGE.search(text) or NEGATION.search(text) or FORBIDS.search(text))


def is_condition(text: str) -> bool:
    return bool(_CONDITION.search(text))


def frame(text: str) -> str:
    """The text without what it quotes, or gives after a colon."""
    return COLON.split(QUOTED.sub("", text), maxsplit=1)[0]


def cancels(answer: str) -> bool:
    """Whether all that it says is to drop the request."""
    return bool(_CANCELS.fullmatch(answer[:100]))


def gives_up(answer: str) -> bool:
    return cancels(answer) or bool(_PASSES.fullmatch(answer[:100]))


def yes_or_no(answer: str) -> bool | None:
    """None for anything but a plain yes or no, such as "yes, but not today" or "Is it correct?"."""
    said = set(words(answer)) - _set("please thanks thank you do it go ahead i am is")
    if not said or is_question(answer):
        return None
    return True if said <= _YES else False if said <= _NO | {"not"} else None


@dataclass(frozen=True)
class Piece:
    """A stretch of a message that may be a request of its own."""

    start: int
    end: int
    sentence: bool = True
    """It starts a sentence."""
    joined_by: str = ""
    """Such as "and" or "also"."""
    in_text: bool = False
    """It may be part of the text that follows a colon."""

    @property
    def marked(self) -> bool:
        """The user said that it is a further request."""
        return self.joined_by not in ("", "and")

    @property
    def follows(self) -> bool:
        return "then" in self.joined_by or "after" in self.joined_by


def pieces(message: str, most: int) -> list[Piece]:
    """Cuts at every place where a new request could begin, or nowhere if there are over `most`.

    Nothing is cut inside quotes, or from a condition or a negation that may cover it. After a colon, only a
    question, or a sentence that starts with a word such as "also", is cut off.
    """
    text = blank(message, (match.span() for match in QUOTED.finditer(message)), "_")
    found: list[Piece] = []
    current = Piece(0, len(text))
    gaps = list(islice(_BREAK.finditer(text[:READ]), most))
    for gap in gaps if len(gaps) < most else []:
        before, join = text[current.start : gap.start()], " ".join(words(gap["join"]))
        sentence = gap["stop"] is not None
        covered = _CONDITION.search(before) or (NEGATION.search(before) and not is_question(before))
        if gap.end() == len(text) or not before.strip() or (covered and not sentence):
            continue
        following = Piece(gap.end(), len(text), sentence, join)
        if (current.in_text or COLON.search(before + " ")) and not (sentence and following.marked):
            if not (sentence and re.match(r"[^.!\n]*\?", text[gap.end() :]) and is_question(text[gap.end() :])):
                continue
            following = replace(following, in_text=True)
        found.append(replace(current, end=gap.start()))
        current = following
    return [*found, current]


def after_politeness(spoken: str) -> str:
    return _POLITE.sub("", spoken, count=1)
