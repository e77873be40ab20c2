"""Nests an audit's lines: turns in a session, calls in a turn, and agents and requests in a call."""

from collections import Counter
from collections.abc import Sequence

from ..core import events
from ..core.events import Event
from .audit_lines import Node, joined, line, name, quoted


def outline(listed: Sequence[Event]) -> list[Node]:
    """Every event is in exactly one node. Those that would only repeat a line share its node."""
    builder = _Builder(listed)
    for event in listed:
        builder.add(event)
    for node in builder.unfinished.values():
        node.add(Node("no result", "", "open"))
    return builder.top.children


def _taken(listed: Sequence[Event]) -> dict[tuple[str, str], Event]:
    """The message that began each turn. Of several with one ID, it is the first that was not refused."""
    turns = {(each.workflow_id, each.message) for each in listed if isinstance(each, events.Turn)}
    refusals = Counter((each.workflow_id, each.message, each.by) for each in listed if isinstance(each, events.Refused))
    taken: dict[tuple[str, str], Event] = {}
    for each in listed:
        if isinstance(each, events.Message) and (key := (each.workflow_id, each.message)) in turns:
            taken[key] = each
            refusals[*key, each.user] -= 1
            if refusals[*key, each.user] < 0:
                turns.remove(key)
    return taken


class _Builder:
    def __init__(self, listed: Sequence[Event]) -> None:
        self.top = Node("", "")
        self.unfinished: dict[tuple[str, str], Node] = {}
        self._homes: dict[str, Node] = {}
        """Each workflow's own node."""
        self._turns: dict[str, Node] = {}
        self._calls: dict[str, Node] = {}
        self._before_reset: set[str] = set()
        self._taken = _taken(listed)
        self._answers = {each.message for each in listed if isinstance(each, events.Answer)}
        self._foreign = {each.workflow_id for each in listed if isinstance(each, events.Workflow)}
        self._held: dict[tuple[str, str], Event] = {}

    def add(self, event: Event) -> None:
        own, node = event.workflow_id, line(event)
        home = self._homes.get(own)
        place = self._turns.get(own) or home or self._above(event)
        match event:
            case events.Session() | events.Workflow() if home is None:
                self._homes[own] = place.add(node)
            case events.Session() if event.how == "continued":
                place.events.append(event)
            case events.Request():
                self._homes[own] = self._above(event).add(node)
            case events.Handover():
                above = self._above(event)
                if above is not self._calls.get(event.caller):
                    above = above.add(Node("agent", name(event.agent)))
                above.text = f"{name(event.agent)} as {name(own)}"
                self._homes[own] = above
                above.add(node)
            case events.Message() if self._taken.get((own, event.message)) is event:
                self._held[own, event.message] = event
            case events.Message() if event.message in self._answers:
                place.events.append(event)
            case events.Turn():
                if message := self._taken.get((own, event.message)):
                    node.text = line(message).text
                if held := self._held.pop((own, event.message), None):
                    node.events.insert(0, held)
                self._turns[own] = (home or place).add(node)
            case events.Plan() if event.attempts < 2 and event.used:
                place.events.append(event)
            case events.Call():
                (self._call(f"{own}#{event.within}") or place).add(node)
                self._before_reset.discard(f"{own}#{event.call}")
                self._calls[f"{own}#{event.call}"] = self.unfinished[event.run_id, event.call] = node
                if event.choice == "agent":
                    node.add(Node("why", joined(*map(quoted, filter(None, [event.reason, event.description])))))
            case events.Result():
                self._result(event, node, self._call(f"{own}#{event.call}") or place)
            case events.Reply():
                place.add(node)
                self._turns.pop(own, None)
            case events.Settled() if event.by and event.ending in ("approved", "rejected", "answered"):
                place.events.append(event)
            case events.Interrupted(how="reset"):
                self._turns[own] = (home or place).add(node)
                self._before_reset |= {key for key in self._calls if key.startswith(f"{own}#")}
            case events.Ended():
                place.add(node)
                self._turns.pop(own, None)
            case _:
                place.add(node)

    def _result(self, event: events.Result, node: Node, call: Node) -> None:
        self.unfinished = {key: each for key, each in self.unfinished.items() if each is not call}
        last = call.children[-1].events[-1:] if call.children else []
        if last and isinstance(last[0], events.Reply) and (last[0].status, last[0].text) == (event.status, event.text):
            call.events.append(event)
        else:
            call.add(node)

    def _call(self, key: str) -> Node | None:
        """A call that was chosen before a reset and goes on after it gets a second line, below the reset."""
        if key in self._before_reset and (turn := self._turns.get(key.rpartition("#")[0])):
            self._before_reset.remove(key)
            self._calls[key] = turn.add(Node(self._calls[key].label, self._calls[key].text))
        return self._calls.get(key)

    def _above(self, event: Event) -> Node:
        """Where a workflow's first event belongs."""
        parent = event.parent_id or ""
        call = None if parent in self._foreign else self._call(getattr(event, "caller", ""))
        return call or self._turns.get(parent) or self._homes.get(parent) or self.top
