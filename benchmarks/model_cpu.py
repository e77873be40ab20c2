"""The planner's CPU for one Chat Completions call, by the length of the conversation."""

import asyncio
import statistics
import time

from retinue.activities.models import ModelPlanner
from retinue.activities.planning import View
from retinue.core.catalog import Catalog
from retinue.core.definitions import Agent, Definitions
from retinue.core.privacy import Mask
from retinue.core.requests import User
from retinue.core.schemas import Value, object_schema
from retinue.core.spec import Offer, Spec
from retinue.core.transcript import Call, Entry, Plan, Result, Said, Transcript
from retinue.testing.model import ScriptedModel, call

CALLS = 300


def turn(number: int) -> list[Entry]:
    return [
        Said(role="user", text=f"{number} " + "word " * 25),
        Plan(calls=[Call(id=f"c{number}", name="tool_0", arguments={"field_0": "value"})]),
        Result(call=f"c{number}", text='{"key": "value"}, ' * 40),
        Plan(text=f"{number} " + "reply " * 60),
    ]


async def main() -> None:
    schema = object_schema({f"field_{n}": Value(description="What it is for. " * 5) for n in range(4)})
    offers = [Offer(name=f"tool_{n}", description="What it does. " * 5, parameters=schema) for n in range(14)]
    catalog, planner = Catalog(Definitions(agents={"desk": Agent()}), "queue"), ModelPlanner()
    with ScriptedModel() as model:
        model.script("desk", lambda _: call("tool_0", field_0="value"))
        spec = Spec(agent="desk", instructions="A rule. " * 768, model=model.for_agent("desk"), offers=offers)
        for turns in (1, 15, 60):
            earlier = Transcript().plus(entry for number in range(turns - 1) for entry in turn(number))
            spent: list[float] = []
            for number in range(CALLS):
                transcript = earlier.plus(turn(turns * 1000 + number)[:3])
                view = View(spec, transcript, Mask([], []), User(name="ada"), True, catalog)
                # The server runs in other threads, which this clock leaves out.
                started = time.thread_time()
                await planner.plan(view)
                spent.append(time.thread_time() - started)
                model.prompts.clear()
            print(f"{turns * 4} messages: median {statistics.median(spent) * 1000:.1f} ms")
    await planner.close()


if __name__ == "__main__":
    asyncio.run(main())
