"""The local planner: turn by turn with the real router, and then in a session."""

import textwrap

import pytest

from retinue.activities import router
from retinue.activities.local_planner import LocalPlanner
from retinue.activities.planning import View
from retinue.activities.project import Project
from retinue.activities.routers import router_for
from retinue.core.privacy import Mask
from retinue.core.requests import User
from retinue.core.transcript import Citation, Result, Said, Transcript

AGENTS = """
    agents:
      helpdesk:
        permissions: [tickets.write]
        tools: [tools:open_ticket]
        topics:
          translate: {description: Translate a text into another language., prompt: Translate}
          remember_device: {description: Note which device the user has., run: tools:remember_device}
        connected:
          sales:
            when: The user asks what a product costs.
            history: none
            inputs: {customer: "{{ user.name }}"}
          records: {when: The user wants a customer record deleted.}
      sales:
        description: Quotes prices for hardware.
        examples: ["How much is a laptop?", "What does a monitor cost?"]
        inputs: {customer: {type: string}}
        tools: [tools:get_price]
      records:
        description: Keeps customer records.
        examples: [Delete record 42, Erase this customer's data]
        permissions: [records.delete]
        tools: [tools:delete_record]
      clerk:
        private: [pin]
        permissions: [records.delete]
        tools: [tools:delete_record, tools:show_record, tools:unlock_door, tools:weather, tools:invite]
        knowledge: {handbook: {folder: ., description: Rules for holidays and sick leave.}}
      twins:
        tools: [{run: tools:weather, name: weather_a}, {run: tools:weather, name: weather_b}]
        fallback: sorry
        topics: {sorry: {description: Bake a cake., steps: [say: Sorry.]}}
      steward:
        connected: {records: {hidden: true}}
        topics: {purge: {description: Purge old records., steps: [{call: records, with: {task: Delete record 1}}]}}
      broker:
        connected: {abroad: }
      quoter:
        outputs: {price: {type: integer}}
        tools: [tools:get_price]
    services: {abroad: {description: Quotes shipping prices., a2a: "http://127.0.0.1:9"}}
    approvals: {records.delete: {by: [sam]}}
"""

TOOLS = '''
    from typing import Literal

    @tool(permission="tickets.write", idempotent=True)
    def open_ticket(summary: str) -> str:
        """Open a support ticket."""
        effect(f"ticket {summary}")
        return "The ticket is open."

    @tool(read_only=True)
    def get_price(ctx: Context, product: Literal["laptop", "monitor"]) -> str:
        """Look up the price of a product."""
        return f"A {product} costs 999 for {ctx.variables['customer']}."

    @tool(permission="records.delete")
    def delete_record(record_id: int) -> str:
        """Delete a customer record for good."""
        effect(f"deleted {record_id}")
        return f"Record {record_id} is deleted."

    @tool(read_only=True)
    def remember_device(ctx: Context, device: str) -> str:
        """Keep the user's device for later turns."""
        ctx.variables["device"] = device
        return f"Noted: {device}."

    @tool(read_only=True)
    def show_record(record_id: int) -> str:
        """Show a customer record."""

    @tool
    def unlock_door(pin: str) -> str:
        """Unlock the door."""

    @tool
    def invite(guest: str) -> str:
        """Send an invitation."""

    @tool(read_only=True)
    def weather(city: str) -> str:
        """Get the weather forecast."""
'''


@pytest.fixture(scope="module")
def catalog(tmp_path_factory):
    folder = tmp_path_factory.mktemp("planner")
    (folder / "tools.py").write_text("from retinue.core import Context, tool\n" + textwrap.dedent(TOOLS))
    (folder / "agents.yaml").write_text(textwrap.dedent(AGENTS))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RETINUE_HOME", str(folder / "home"))
        patch.delenv("RETINUE_MODEL", raising=False)
        yield Project(folder / "agents.yaml").current()


@pytest.fixture
def turn(catalog):
    """Plans a whole turn. Each step is a list of `(name, *arguments)`, or "?" for a question."""

    class Turn:
        async def __call__(self, agent, message, *answers, variables=None, results=None, root=True):
            spec, answers, count = catalog.spec(agent), list(answers), 1
            transcript = Transcript().plus([Said(role="user", text=message, variables=variables or {})])
            steps, self.questions, self.reply = [], [], None
            while True:
                mask = Mask(spec.private, [transcript.variables])
                view = View(spec, transcript, mask, User(name="ann"), root, catalog, count)
                plan = (await LocalPlanner().plan(view)).plan
                count += len(plan.calls)
                if not plan.calls:
                    self.reply = plan.text
                    return steps
                if plan.calls[0].name == "ask_user":
                    steps.append("?")
                    self.questions.append(plan.calls[0].arguments["question"])
                    if not answers:
                        return steps
                    given = [Result(call=plan.calls[0].id, text=answers.pop(0))]
                else:
                    steps.append([(call.name, *call.arguments.values()) for call in plan.calls])
                    if plan.calls[0].name == "finish":
                        return steps
                    given = [Result(call=c.id, **(results or {}).get(c.name, {"text": c.name})) for c in plan.calls]
                transcript = transcript.plus([plan, *given])

    return Turn()


def deletes(*records):
    return [("delete_record", record) for record in records]


@pytest.mark.parametrize(
    ("message", "steps"),
    [
        ("What does a monitor cost?", [[("sales",)]]),
        ("Delete record 42", [[("records", "Delete record 42")]]),
        ("Open a ticket: delete record 7 fails", [[("open_ticket", "delete record 7 fails")]]),
        ("Open a ticket for my broken screen", [[("open_ticket", "Open a ticket for my broken screen")]]),
        ("Open a ticket", ["?"]),
        ("My device is a ThinkPad", [[("remember_device", "ThinkPad")]]),
        ("How much is a laptop? Also delete record 7", [[("sales",), ("records", "delete record 7")]]),
        ("How much is a laptop and delete record 7", [[("sales",), ("records", "delete record 7")]]),
        ("Delete record 7, then tell me the price of a laptop", [[("records", "Delete record 7")], [("sales",)]]),
        ("My device is a ThinkPad. How much is a monitor?", [[("remember_device", "ThinkPad")], [("sales",)]]),
        (
            "How much is a laptop? Delete record 7. What does a monitor cost?",
            [[("sales",), ("records", "Delete record 7.")]],
        ),
        (
            "Delete record 7. How much is a laptop? Don't delete record 7",
            [[("records", "Delete record 7.\nDon't delete record 7"), ("sales",)]],
        ),
        ("Delete record 7. Only if Bob agrees.", [[("records", "Delete record 7. Only if Bob agrees.")]]),
        ("Open a ticket: it hums. How much is a laptop?", [[("open_ticket", "it hums.")], [("sales",)]]),
    ],
)
async def test_each_request_goes_to_its_choice(turn, message, steps):
    assert await turn("helpdesk", message) == steps


@pytest.mark.parametrize(
    ("message", "steps"),
    [
        ("delete records 41 and 42", [deletes(41, 42)]),
        ("Delete record 41 and delete record 42", [deletes(41, 42)]),
        ("What do 3 laptops cost? Also delete record 7", [deletes(7)]),
        ("don't delete record 42", []),
        ("was record 42 deleted?", []),
        ("Delete record 42. Never mind.", []),
        ("Delete record 42. Who wrote Hamlet? Never mind.", []),
        ("Delete record 7.\nDon't delete record 7", ["?"]),
        ("Delete record 42. Do not do it before Friday.", ["?"]),
        ("Delete record 42. No wait, delete record 43", ["?"]),
        ("Delete record 42. Sorry, I meant record 43", ["?"]),
        ("Delete record 42. And record 43 too", [deletes(42, 43)]),
        ("Restore record 42", ["?"]),
        ("Delete record 4.2", ["?"]),
        ("Delete a record", ["?"]),
        ("Delete records " + ", ".join(map(str, range(1, 20))) + " and 20", []),
        ("Delete record 42 " + "and so on, " * 20_000, ["?"]),
    ],
    ids=lambda value: str(value)[:45],
)
async def test_a_write_is_never_guessed(turn, message, steps):
    assert await turn("records", message, root=False) == steps


@pytest.mark.parametrize(
    ("message", "answers", "steps"),
    [
        ("Delete a record", ["42"], ["?", deletes(42)]),
        ("Delete a record", ["41 or 42", "please delete record 42"], ["?", "?", deletes(42)]),
        ("Delete a record", ["hm", "don't delete record 42", "4.2", "42"], ["?", "?", "?"]),
        ("Delete a record", ["never mind"], ["?"]),
        ("Delete a record", ["Show record 42"], ["?"]),
        ("Delete record 42 if it is empty", ["yes"], ["?", deletes(42)]),
        ("Delete record 42 if it is empty", ["yes, if it is", "no"], ["?", "?"]),
        ("Send an invitation", ["What is the weather in Oslo?"], ["?"]),
    ],
)
async def test_answers_to_questions(turn, message, answers, steps):
    assert await turn("clerk", message, *answers) == steps
    assert turn.reply.startswith("I did not act on" if steps[-1] == "?" else "delete_record")


@pytest.mark.parametrize(
    ("message", "variables", "steps"),
    [
        ("Delete the record", {"record_id": 41}, [deletes(41)]),
        ("Delete record 41", {"record_id": "41"}, [deletes(41)]),
        ("Delete record 42", {"record_id": 41}, ["?"]),
        ("Delete another record", {"record_id": 41}, ["?"]),
        ("Delete the oldest record", {"record_id": 41}, ["?"]),
        ("Show record 42", {"record_id": 41}, [[("show_record", 42)]]),
        ("Send an invitation", {"guest": "Ann"}, [[("invite", "Ann")]]),
        ("Send an invitation to Bob", {"guest": "Ann"}, ["?"]),
        ("send an invitation to bob", {"guest": "Ann"}, ["?"]),
        ("What is the weather?", {"city": "Oslo"}, [[("weather", "Oslo")]]),
        ("What is the weather in New York?", {"city": "Oslo"}, [[("weather", "New York")]]),
        ("Unlock the door", {"pin": "9911"}, ["?"]),
        ("was record 42 deleted?", {}, [[("show_record", 42)]]),
    ],
)
async def test_known_values_are_used_unless_private_or_contradicted(turn, message, variables, steps):
    assert await turn("clerk", message, variables=variables) == steps


async def test_a_step_topic_that_writes_is_guarded_and_an_outside_agent_may_be_asked(turn):
    assert await turn("steward", "Purge old records") == [[("purge",)]]
    assert await turn("steward", "Were the old records purged?") == []
    assert await turn("broker", "What is the price of shipping?") == [[("abroad",)]]


async def test_a_child_keeps_quiet_about_what_is_not_its_part(turn):
    message = "Also delete record 7. How much is a laptop? Also book a flight"
    assert await turn("sales", message, root=False) == [[("get_price", "laptop")]]
    assert turn.reply == "get_price"


async def test_what_does_not_fit_is_said(turn):
    assert await turn("helpdesk", "Who painted the Mona Lisa?") == []
    assert "- Open a support ticket" in turn.reply
    assert "Translate" not in turn.reply
    assert await turn("helpdesk", "How much is a laptop? Who painted the Mona Lisa?") == [[("sales",)]]
    assert turn.reply.startswith('sales\nI cannot help with "Who painted the Mona Lisa?"')


async def test_close_choices_are_asked_about_and_the_fallback_takes_the_rest(turn, catalog):
    assert await turn("twins", "Get the weather forecast for Oslo", "hm", "weather_b") == [
        "?",
        "?",
        [("weather_b", "Oslo")],
    ]
    assert "Which did you mean?" in turn.questions[0]
    assert await turn("twins", "Who painted the Mona Lisa?") == [[("sorry",)]]
    assert router_for(catalog, catalog.spec("twins")).names == ("weather_a", "weather_b")


async def test_a_failure_is_reported_and_stops_what_was_to_follow(turn):
    results = {"delete_record": {"status": "unknown", "text": "The worker died."}}
    assert await turn("clerk", "Delete record 7, then show record 8", results=results) == [deletes(7)]
    assert turn.reply.splitlines() == [
        "delete_record (7) may or may not have taken effect. The worker died.",
        'I did not act on "show record 8", because the step before it did not succeed.',
    ]


async def test_knowledge_answers_with_its_best_passage(turn):
    cited = [Citation(knowledge="handbook", source="a.md", text=text) for text in ("25 days.", "Other.")]
    message = "How many holidays do I get?"
    steps = await turn("clerk", message, results={"handbook": {"text": "all", "citations": cited}})
    assert (steps, turn.reply) == ([[("handbook", message)]], "25 days.")


@pytest.mark.parametrize("text", ["999", '{"price": 999}', "The price is 999."])
async def test_outputs_come_from_results(turn, text):
    steps = await turn("quoter", "Price of a laptop?", results={"get_price": {"text": text}}, root=False)
    assert steps[-1] == [("finish", text, 999)]


@pytest.mark.parametrize("result", [{"text": "Ask again in 5 days."}, {"status": "error", "text": "999"}])
async def test_outputs_are_not_made_up(turn, result):
    assert len(await turn("quoter", "Price of a laptop?", results={"get_price": result}, root=False)) == 1
    assert turn.reply.endswith("I cannot give a value for price.")


async def test_a_restart_learns_nothing_again_and_warming_never_raises(catalog, monkeypatch, caplog):
    spec = catalog.spec("helpdesk")
    first = router_for(catalog, spec)
    assert router_for(catalog, catalog.spec("helpdesk")) is first

    def refuse(*_):
        raise OSError("no model")

    monkeypatch.setattr(router, "embed", refuse)
    restarted = type(catalog)(catalog.definitions, catalog.task_queue, catalog.functions)
    assert router_for(restarted, spec).route("Delete record 1") == first.route("Delete record 1")
    await LocalPlanner().warm(restarted, [catalog.spec("helpdesk").replace(offers=spec.offers[:1])])
    assert "no model" in caplog.text


async def test_a_whole_session_with_no_language_model(retinue, write_project, ledger):
    file = write_project(AGENTS + "    approvers: {sam: {key: sam.pub}}\n", TOOLS)
    agents = await retinue(file, scripted=False)
    turn = await agents.run("My device is a ThinkPad. How much is a laptop? Also delete a record", user="ann")
    assert "Which record id?" in turn.requests[0].question
    turn = await agents.run("7", session=turn.session, user="ann")
    assert (turn.requests[0].arguments, ledger()) == ({"record_id": 7}, [])
    await agents.approve_as("sam", turn.requests[0])
    reply = (await agents.wait(turn.session)).reply
    assert reply == "Noted: ThinkPad.\nA laptop costs 999 for ann.\nRecord 7 is deleted."
    turn = await agents.run("Don't delete record 8", session=turn.session, user="ann")
    assert (turn.status, ledger()) == ("replied", ["deleted 7"])
