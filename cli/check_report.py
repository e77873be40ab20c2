"""What `retinue check` found, as text and as JSON."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from rich.cells import cell_len

from ..core.advice import Finding
from ..core.authority import USER
from ..core.catalog import Catalog
from ..core.chains import Bar
from ..core.changes import Change
from ..core.decisions import eligible
from ..core.definitions import Rule
from ..core.display import one_line
from ..core.errors import Problem
from ..core.parsing import Source
from ..core.reach import Reach, Stop, effect, verdict
from ..core.wire import Values

_UNSEEN = ("service", "a2a")


@dataclass
class Report:
    catalog: Catalog | None = None
    """None if the definitions do not load."""
    source: Source | None = None
    reached: list[Reach] = field(default_factory=list[Reach])
    findings: list[Finding] = field(default_factory=list[Finding])
    changes: list[Change] | None = None
    notes: list[str] = field(default_factory=list[str])
    diagram: str | None = None

    def data(self) -> Values:
        data: Values = {
            "reach": [self._reach(each) for each in self.reached],
            "findings": [
                {"level": each.level, "code": each.code, **self._problem(each.problem)} for each in self.findings
            ],
        }
        if self.changes is not None:
            data["changes"] = [
                {
                    "kind": each.kind,
                    **self._problem(each.problem),
                    "reach": each.reach and self._reach(each.reach),
                }
                for each in self.changes
            ]
            data["notes"] = self.notes
        return data | ({"mermaid": self.diagram} if self.diagram else {})

    def text(self) -> str:
        """The tables are left out when a diagram or a comparison was asked for."""
        lines = [] if self.diagram or self.changes is not None else list(self._tables())
        if self.changes is not None:
            lines.append("Newly allowed:" if self.changes else "Nothing is newly allowed.")
            for change in self.changes:
                lines.append(f"  {self._placed(change.problem).place}: {change.problem.message}")
                if change.reach and len(change.reach.chain) > 1:
                    lines.append(f"    by {' → '.join(change.reach.chain)}")
            lines += [*(f"note: {note}" for note in self.notes), ""]
        for each in self.findings:
            problem = self._placed(each.problem)
            # A message of our own names its subject. One from the file's schema needs the path.
            said = problem if each.code == "definition" else f"{problem.place}: {problem.message}"
            lines.append(f"{each.level}: {said} [{each.code}]")
        count = Counter(each.level for each in self.findings)
        lines.append(f"Errors: {count['error']}. Warnings: {count['warning']}. Advice: {count['advice']}.")
        return "\n".join(map(one_line, lines))

    def _tables(self) -> Iterator[str]:
        for caller, group in groupby(self.reached, lambda each: each.caller):
            rows = [["CALL", "EFFECT", "PERMISSION", "CHAIN", "VERDICT"], *map(self._row, group)]
            kind = "the outside agent" if "/" in caller else "the entry"
            yield "From a user who is given no permissions" if caller == USER else f"From {kind} {caller}"
            yield from _aligned(rows)
            yield ""

    def _row(self, reach: Reach) -> list[str]:
        assert self.catalog
        kind = effect(self.catalog, reach.choice)
        said = [self._stop(stop, reach) for stop in reach.stops]
        if not reach.chain:
            said = [f"possibly {reach.verdict}"]
        elif reach.verdict == "free":
            said.insert(0, "free")
        if kind in _UNSEEN and reach.verdict != "denied":
            said.append("what it does cannot be seen from here")
        chain = " → ".join(reach.chain or ["…", reach.agent])
        return [reach.choice.offer.name, kind, reach.choice.permission or "-", chain, "; ".join(said)]

    def _stop(self, stop: Stop, reach: Reach) -> str:
        link = "" if stop.choice is reach.choice else f"the link {stop.agent} → {stop.choice.offer.name}"
        if stop.bars >= Bar.DENIED:
            return f"denied at {link}: {stop.why}" if link else f"denied: {stop.why}"
        needs = ["the user's consent"] if stop.bars & Bar.CONSENT else []
        if rule := self._rule(stop):
            who = f"approval by {f'{rule.quorum} of ' if rule.quorum > 1 else ''}{', '.join(rule.by)}"
            needs.append(f"{who} ({stop.why})" if stop.why else f"{who} when {rule.also_when}")
        return f"{link} needs {' and '.join(needs)}".strip()

    def _rule(self, stop: Stop) -> Rule | None:
        assert self.catalog
        asks = stop.bars & (Bar.APPROVAL | Bar.CONDITIONAL)
        return self.catalog.definitions.approvals[stop.choice.permission or ""] if asks else None

    def _reach(self, reach: Reach) -> Values:
        assert self.catalog
        stops: list[Values] = []
        for stop in reach.stops:
            rule = self._rule(stop)
            stops.append(
                {"agent": stop.agent, "call": stop.choice.offer.name, "permission": stop.choice.permission}
                | {"verdict": verdict(stop.bars), "consent": bool(stop.bars & Bar.CONSENT), "why": stop.why}
                | (
                    {
                        "by": rule.by,
                        "approvers": eligible(self.catalog.definitions, rule),
                        "quorum": rule.quorum,
                    }
                    | {"when": None if stop.why else rule.also_when}
                    if rule
                    else {}
                )
            )
        return {
            "caller": reach.caller,
            "agent": reach.agent,
            "call": reach.choice.offer.name,
            "effect": effect(self.catalog, reach.choice),
            "permission": reach.choice.permission,
            "verdict": reach.verdict,
            "consent": bool((reach.before | reach.own) & Bar.CONSENT),
            "chain": reach.chain or None,
            "stops": stops,
        }

    def _placed(self, problem: Problem) -> Problem:
        return self.source.place([problem])[0] if self.source and problem.at and not problem.place else problem

    def _problem(self, problem: Problem) -> Values:
        file, _, line = self._placed(problem).place.rpartition(":")
        return {
            "file": file or None,
            "line": int(line) if line else None,
            "at": problem.at,
            "message": problem.message,
        }


def _aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """One line for each row, never wrapped or cut, so that the table can be searched and compared."""
    shown = [list(map(one_line, row)) for row in rows]
    sizes = {cell: cell_len(cell) for cell in {cell for row in shown for cell in row[:-1]}}
    widths = [max(sizes[row[column]] for row in shown) for column in range(len(shown[0]) - 1)]
    for *cells, last in shown:
        padded = (cell + " " * (width - sizes[cell]) for cell, width in zip(cells, widths, strict=True))
        yield "  ".join(["", *padded, last])
