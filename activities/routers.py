"""One router for each agent's choices, shared by the local planner and a language model's shortlist."""

import threading
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from ..core.catalog import Catalog
from ..core.spec import Spec
from .home import home
from .router import Profile, Router


@dataclass
class _Entry:
    lock: threading.Lock = field(default_factory=threading.Lock)
    router: Router | None = None


_entries = WeakKeyDictionary[Catalog, dict[str, _Entry]]()


def router_for(catalog: Catalog, spec: Spec) -> Router:
    """The router over the spec's choices, less its fallback topic. Thread-safe.

    The first call learns, or reads what an earlier process learned, so keep it off the event loop.
    """
    entry = _entries.setdefault(catalog, {}).setdefault(spec.digest, _Entry())
    with entry.lock:
        if entry.router is None:
            profiles = {
                offer.name: Profile(offer.description, examples_of(catalog, spec.agent, offer.name))
                for offer in spec.choices
                if offer.name != spec.fallback
            }
            entry.router = Router.learn(profiles, home("routers"))
        return entry.router


def examples_of(catalog: Catalog, agent: str, name: str) -> tuple[str, ...]:
    """Empty for a choice that has left the file since the turn began."""
    choice = catalog.choices.get(agent, {}).get(name)
    return choice.examples if choice else ()
