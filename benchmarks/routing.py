"""Times the local planner on a labelled set, and writes the set as an agents file for `retinue eval`.

python benchmarks/routing.py DATA AGENTS_FILE [--every N]

DATA holds `choices.json` (name to description and examples) and `cases.csv`. Run it twice: the second run's
`start` is a restart, which reads what the first one learned.
"""

import argparse
import asyncio
import json
import statistics
import time
from pathlib import Path

from retinue.activities.local_planner import LocalPlanner, agenda_of
from retinue.activities.planning import View
from retinue.activities.project import Project
from retinue.activities.routers import router_for
from retinue.client.evaluation import read_cases
from retinue.core.privacy import Mask
from retinue.core.requests import User
from retinue.core.transcript import Said, Transcript


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("agents", type=Path)
    parser.add_argument("--every", type=int, default=1, help="Take every Nth case.")
    given = parser.parse_args()
    choices = json.loads((given.data / "choices.json").read_bytes())
    agents = {"agents": {"main": {"connected": dict.fromkeys(choices)}, **choices}}
    given.agents.write_text(json.dumps(agents, ensure_ascii=False), encoding="utf-8")
    catalog, planner = Project(given.agents).current(), LocalPlanner()
    spec = catalog.spec("main")

    started = time.process_time()
    await planner.warm(catalog, [spec])
    figures = {"start_cpu_s": time.process_time() - started}
    cases = read_cases(given.data / "cases.csv")[:: given.every]
    steps: list[float] = []
    routes: list[float] = []
    by_router = by_planner = 0
    for case in cases:
        transcript = Transcript().plus([Said(role="user", text=case.message)])
        view = View(spec, transcript, Mask([], []), User(name="benchmark"), True, catalog)
        started = time.process_time()
        plan = (await planner.plan(view)).plan
        planned = time.process_time()
        route = router_for(catalog, spec).route(case.message)
        steps.append(planned - started)
        routes.append(time.process_time() - planned)
        by_router += route.name == case.expected
        by_planner += {each.name for each in [*plan.calls, *agenda_of(plan).todo]} == {case.expected}
    figures |= {
        "route_median_cpu_ms": 1000 * statistics.median(routes),
        "step_median_cpu_ms": 1000 * statistics.median(steps),
        "step_p95_cpu_ms": 1000 * statistics.quantiles(steps, n=20)[-1],
        "in_scope": sum(bool(case.expected) for case in cases),
        "right_by_router": by_router,
        "right_by_planner": by_planner,
    }
    print(json.dumps({name: round(value, 2) for name, value in figures.items()}))


if __name__ == "__main__":
    asyncio.run(main())
