"""Splits a message into the things that it asks for, and finds the choice for each."""

from dataclasses import dataclass, replace
from functools import lru_cache

from ..core import phrasing
from ..core.catalog import Catalog, all_steps
from ..core.extraction import Reading, is_free, read_request
from ..core.handover import TASK
from ..core.mood import Mood, Wording, mood
from ..core.phrasing import READ, Piece
from ..core.slots import Slot, slots_of
from ..core.spec import Offer
from .planning import View
from .router import Route
from .routers import examples_of, router_for

_PIECES = 40
"""A message with more is pasted text, and is read as one request."""

# Confidences. The router's own bar is 0.5.
_LEAN = 0.3
_CLEAR = 0.62
_CERTAIN = 0.74

_NEAR = 0.7
"""The share of the best score from which wording may decide between two choices."""

_wording = lru_cache(maxsize=4096)(Wording.of)


@dataclass(frozen=True)
class Intent:
    piece: Piece
    route: Route


class Reader:
    """Reads messages for one agent. Its methods compute, so keep them off the event loop."""

    def __init__(self, view: View) -> None:
        self._view = view
        self._offers = view.spec.by_name
        self._router = router_for(view.catalog, view.spec)

    def intents(self, message: str) -> list[Intent]:
        """In the order written. A child gets only those that fit it, unless none does."""
        whole = Intent(Piece(0, len(message)), self.route(message))
        pieces = phrasing.pieces(message, _PIECES)
        # "Never mind" may take back all that came before it, so it stays with all of it.
        splits = pieces[1:] and not phrasing.FORBIDS.search(message[-100:])
        found = self._split(message, pieces, whole.route) if splits else []
        fitting = [each for each in found if each.route.name]
        if self._view.root:
            return found if fitting else [whole]
        best = max(found or [whole], key=lambda each: each.route.confidence)
        return fitting or [replace(best, route=self._lean(message[best.piece.start : best.piece.end], best.route))]

    def route(self, text: str) -> Route:
        text = text[:READ]
        route = self._router.route(text)
        # In "Open a ticket: what does a laptop cost?", what follows the colon is only an argument.
        if (frame := phrasing.frame(text)) != text:
            framed = self._router.route(frame)
            if framed.name and (framed.confidence > route.confidence or self._takes_text(framed.name, frame)):
                route = framed
        if route.name and self.writes(route.name) and (route.rival or self.mood(text, route.name) != "order"):
            return self._by_wording(text, route)
        return route

    def slots(self, name: str) -> list[Slot]:
        """What is to be found in the message: all but a connected agent's task."""
        offer = self._offers[name]
        return [each for each in slots_of(offer.parameters) if (offer.kind, each.key) != ("agent", TASK)]

    def wording(self, name: str) -> Wording:
        catalog, spec = self._view.catalog, self._view.spec
        examples = examples_of(catalog, spec.agent, name)
        if len(spec.choices) == 1 and spec.agent in catalog.agents:
            examples += tuple(catalog.agents[spec.agent].examples)
        inputs = " ".join(f"{each.key} {each.item.enum}" for each in self.slots(name))
        return _wording(name, self._offers[name].description, examples, inputs)

    def read(self, text: str, name: str) -> Reading:
        return read_request(text, self.slots(name), self.wording(name), self.careful(name))

    def mood(self, text: str, name: str) -> Mood:
        """Only a write needs to be asked for in so many words. A connected agent judges that for itself."""
        if not self.writes(name) or name == self._view.spec.fallback:
            return "order"
        return mood(self.read(text, name).framing, self.wording(name))

    def careful(self, name: str) -> bool:
        """Whether a wrong argument could reach a write."""
        offer = self._offers[name]
        return offer.effect != "read" or offer.kind == "agent" or bool(offer.topic and offer.topic.steps)

    def writes(self, name: str) -> bool:
        """Whether choosing it leads to a write, with no other planner to read the message first."""
        offer = self._offers[name]
        return offer.kind != "agent" and _may_write(self._view.catalog, self._view.spec.agent, offer)

    def _takes_text(self, name: str, frame: str) -> bool:
        return any(map(is_free, self.slots(name))) and mood(frame, self.wording(name)) == "order"

    def _by_wording(self, text: str, route: Route) -> Route:
        """Showing a record is near in meaning to deleting it. The verb tells them apart."""
        ranked = self._router.rank(text)[:3]
        near = [name for name, score in ranked if score >= _NEAR * ranked[0][1]]
        if self.mood(text, route.name or "") == "forbids":
            return replace(route, rival=None)
        asked = [name for name in near if mood(self.read(text, name).framing, self.wording(name)) == "order"]
        if not asked and phrasing.is_question(text):
            asked = [name for name in near if not self.careful(name)][:1]
        return Route(asked[0], route.confidence) if len(asked) == 1 else route

    def _lean(self, text: str, route: Route) -> Route:
        """A parent chose this agent, so a weak fit is enough."""
        if route.name or not self._router.names:
            return route
        best = self._router.rank(text[:READ])[0][0]
        alone = len(self._view.spec.choices) == 1
        return Route(best, route.confidence) if alone or route.confidence >= _LEAN else route

    def _split(self, message: str, pieces: list[Piece], whole: Route) -> list[Intent]:
        """Empty unless the message holds several requests. Other pieces stay with the request beside them."""
        found: list[Intent] = []
        for index, piece in enumerate(pieces):
            text = message[piece.start : piece.end]
            route = self.route(text)
            same_agent = found and route.name == found[-1].route.name and self._is_agent(route.name)
            if not same_agent and self._stands_alone(text, piece, route, whole):
                if not found and piece.start:
                    # "Also" says that what came before was a request too, however it was put.
                    lead = Piece(0, pieces[index - 1].end)
                    led = self.route(message[: lead.end])
                    apart = piece.marked and not phrasing.is_condition(message[: lead.end])
                    if apart and led.name not in (None, route.name):
                        found.append(Intent(lead, led))
                found.append(Intent(piece if found else replace(piece, start=0), route))
            elif found:
                found[-1] = replace(found[-1], piece=replace(found[-1].piece, end=piece.end))
        names = [each.route.name for each in found]
        marked = any(each.piece.marked for each in found[1:])
        # Where no part goes where the whole does, the parts mean something else together than apart.
        return found if found[1:] and (marked or whole.name is None or whole.name in names) else []

    def _is_agent(self, name: str | None) -> bool:
        return name is not None and self._offers[name].kind == "agent"

    def _stands_alone(self, text: str, piece: Piece, route: Route, whole: Route) -> bool:
        """The less a piece looks like a request of its own, the better it must fit."""
        opens, frame = piece.sentence or bool(piece.joined_by), phrasing.frame(text)
        if set(phrasing.words(text)) <= phrasing.VAGUE or (piece.in_text and route.confidence < _CERTAIN):
            return False
        if route.name is None:
            return opens and phrasing.is_request(text) and not (phrasing.leans(text) or phrasing.qualifies(frame))
        request = phrasing.is_request(text, self.wording(route.name).verbs)
        if not request and phrasing.qualifies(" ".join(text.split()[:3])):
            return False
        reading = self.read(text, route.name)
        if reading.values or reading.several:
            return request or (not self.writes(route.name) and route.confidence >= _CLEAR)
        if piece.marked and (request or piece.sentence or route.confidence >= _CERTAIN):
            return True
        if request and route.name == whole.name:
            return True
        if not request or not opens or phrasing.leans(text):
            return (request or opens) and text.strip().count(" ") > 0 and route.confidence >= _CERTAIN
        # Two requests blur each other, so each fits better alone. A mere detail of one request fits worse.
        return route.confidence >= min(max(_CLEAR, whole.confidence), _CERTAIN)


def _may_write(catalog: Catalog, agent: str, offer: Offer) -> bool:
    if offer.effect != "read":
        return True
    if offer.kind == "agent":
        theirs = catalog.choices.get(offer.name)
        return theirs is None or any(_may_write(catalog, offer.name, each.offer) for each in theirs.values())
    own = catalog.choices.get(agent, {})
    called = {step.call for step, _ in all_steps(offer.topic.steps or [] if offer.topic else []) if step.call}
    return any(name not in own or _may_write(catalog, agent, own[name].offer) for name in called)
