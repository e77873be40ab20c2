"""Who may cause what. This file is the whole rule.

A call needs a permission, and is made by the last agent of a chain that starts at the session's root.

1. That agent must itself hold the permission. If not, the call is denied, whatever was approved.
2. The call is within authority if every other link holds it too, or is named in that agent's grants.
3. Otherwise it is an escalation: it needs approval under the permission's rule. With no rule, it is denied.
4. A rule's `also_when` demands approval within authority too.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from .catalog import Catalog, Choice
from .errors import ToolError
from .expressions import holds
from .requests import User
from .wire import Values

USER = "user"
"""The session user's name in `grants`."""


@dataclass(frozen=True)
class Ruling:
    verdict: Literal["free", "approval", "denied"]
    why: str = ""


def rule_on(catalog: Catalog, chain: Sequence[str], user: User, choice: Choice, arguments: Values) -> Ruling:
    """The ruling on one call, by the last link of `chain`."""
    ruling = standing(catalog, chain, user, choice)
    rule = catalog.definitions.approvals.get(choice.permission or "")
    if ruling.verdict != "free" or rule is None or rule.also_when is None:
        return ruling
    names = [catalog.agent_at(link) or link for link in chain]
    facts = {"arguments": arguments, "user": user.facts(), "chain": names, "tool": choice.offer.name}
    try:
        if not holds(rule.also_when, facts):
            return ruling
        return Ruling("approval", f"{choice.permission} needs approval when {rule.also_when}")
    except ToolError:
        return Ruling("approval", f"the condition on {choice.permission} cannot be evaluated: {rule.also_when}")


def standing(catalog: Catalog, chain: Sequence[str], user: User, choice: Choice) -> Ruling:
    """The ruling whatever the arguments: rules 1 to 3."""
    permission = choice.permission
    if permission is None:
        return Ruling("free")
    if catalog.fault:
        return Ruling("denied", "the agents file is invalid, so no permission can be checked")

    *callers, last = chain
    actor = catalog.agent_at(last)
    if actor is None or not (choice.implicit or permission in catalog.agents[actor].permissions):
        return Ruling("denied", f"{actor or last} does not hold {permission}")

    granted = {catalog.link(name) for name in catalog.agents[actor].grants.get(permission, [])}
    lacking: list[str] = []
    if user.permissions is not None and USER not in granted:
        # The user holds the root's implicit permissions, and no other agent's.
        held = not callers if choice.implicit else permission in user.permissions
        if not held:
            lacking.append(f"the user {user.name}")
    for link in callers:
        agent = catalog.agent_at(link)
        held = agent is not None and not choice.implicit and permission in catalog.agents[agent].permissions
        if not held and link not in granted:
            lacking.append(agent or link)

    if not lacking:
        return Ruling("free")
    why = f"{' and '.join(lacking)} {'does' if len(lacking) == 1 else 'do'} not hold {permission}"
    if permission in catalog.definitions.approvals:
        return Ruling("approval", why)
    return Ruling("denied", f"{why}, and no rule lets anyone approve it")
